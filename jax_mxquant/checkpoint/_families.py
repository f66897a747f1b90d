"""What is known of transformers' models. A file does not say which matrices are linear layers."""

import re

# Each was converted in every format, and loaded by transformers with the right outputs.
MODEL_TYPES = frozenset(["llama"])

# The rest is matched against the names of layers.
LINEAR = re.compile(
    r".*\.\d+\.(.*\.)?(\w*proj\w*|dense\w*|fc\w*|w[123]|wi(_[01])?|w[qkvo]|[qkvo](_lin)?|out_lin|lin[12]"
    r"|query|key|value|query_key_value|qkv|Wqkv|Wi|Wo|c_fc\w*|c_attn|ffn|ffn_output|linear\w*)"
)
EMBEDDING = re.compile(r"(.*\.)?(\w*(embed|_emb\b|relative_attention_bias)\w*|wte|wpe|shared)")
HEAD = re.compile(
    r"(.*\.)?(\w*head|cls|classifier|score|pooler|embed_out|vocab_\w+|qa_outputs)(\..*)?"
)
ROUTER = re.compile(r"(.*\.)?(gate|router|shared_expert_gate)(\..*)?")
TOWER = re.compile(r"(.*\.)?(\w*(vision|visual|audio)\w*|multi_modal_projector|connector)\..*")
EXPERT = re.compile(r".*\.experts\.\d+\.\w+")
# These hold a transposed weight in a module of their own.
REFUSED: dict[str, str] = {}

# Servers multiply by each of these sets at once, so in NVFP4 it shares one tensor scale.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
