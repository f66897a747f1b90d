"""What is known of transformers' models. A file does not say which matrices are linear layers."""

import re

# Each was converted in every format, and loaded by transformers with the right outputs.
MODEL_TYPES = frozenset(["llama"])

# The rest is matched against the names of layers.
LINEAR = re.compile(
    r".*\.\d+\.(.*\.)?(\w*(proj|dense|linear)\w*|(c_)?fc\w*|lin[12]|ffn(_output)?|w[123]|wi_[01]"
    r"|(query|key|value)(_global)?|query_key_value|c_attn|[wW]?(qkv|[qkvio])|([qkv]|out)_lin)"
)
EMBEDDING = re.compile(r"(.*\.)?(\w*(embe?d|_emb\b|relative_attention_bias)\w*|wte|wpe|shared)")
HEAD = re.compile(
    r"output|(.*\.)?(\w*(head|predictions)|cls|classifier|score|pooler|embed_out|vocab_\w+)(\..*)?"
)
ROUTER = re.compile(r"(.*\.)?(gate|router|shared_expert_gate|ffn_gate_inp)(\..*)?")
TOWER = re.compile(r"(.*\.)?(\w*(vision|visual|audio)\w*|multi_modal_projector|connector)\..*")
ENCODER = re.compile(r"(.*\.)?encoder\..*")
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
