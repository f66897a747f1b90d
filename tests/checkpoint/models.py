"""A small Hugging Face model folder, made without transformers."""

import json

from safetensors.numpy import save_file
from support import normal

_LAYERS = [
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
]
LINEAR = [f"model.layers.{number}.{layer}.weight" for number in (1, 10) for layer in _LAYERS]
LEFT = {
    "model.embed_tokens.weight": normal((8, 64)),
    "lm_head.weight": normal((8, 64), seed=1),
    "model.layers.1.mlp.gate.weight": normal((4, 64)),
    "model.layers.1.odd_proj.weight": normal((8, 40)),
    "model.layers.1.table.weight": normal((8, 64), seed=2),
    "model.layers.1.self_attn.q_proj.bias": normal((8,)),
}
TENSORS = LEFT | {name: normal((8, 64), seed=n, std=n + 1) for n, name in enumerate(LINEAR)}


def write_model(folder, tensors=TENSORS, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    (folder / "tokenizer.json").write_text('{"é": 1}', "utf-8")
    return folder
