"""transformers computes with a converted model what its dequantized weights say.

These tests need the `interop` extra. TEST_ALL_MODELS=1 runs every known type of model.
"""

import os
import shutil
import warnings

import numpy as np
import pytest

import jax_mxquant as mx
from jax_mxquant import checkpoint
from jax_mxquant.checkpoint import _families

with warnings.catch_warnings(action="ignore"):
    pytest.importorskip("compressed_tensors")
    import safetensors.torch
    import torch
    import transformers

    from checkpoint import tiny

pytestmark = pytest.mark.filterwarnings("ignore")  # They are transformers' own.
FORMATS = "mxfp4", "mxfp8", "nvfp4"
CASES = [
    *((kind, format) for kind in ("qwen3", "qwen2_moe", "mixtral", "bert") for format in FORMATS),
    *((kind, "mxfp4") for kind in ("deepseek_v3", "gemma3", "distilbert", "bart")),
    ("t5", "mxfp8"),
]
if os.environ.get("TEST_ALL_MODELS"):
    CASES = [(kind, format) for kind in sorted(_families.ANY_FORMAT) for format in FORMATS]
    CASES += [(kind, "mxfp8") for kind in sorted(_families.ONLY_MXFP8)]


def convert(model, folder, format, **options):
    """Returns the names that were quantized. The folder "plain" gets their values."""
    model.save_pretrained(folder / "source")
    checkpoint.convert(folder / "source", folder / "target", format, **options)
    shutil.copytree(folder / "source", folder / "plain")
    values = {
        name: torch.tensor(np.asarray(mx.dequantize(q, np.float32)))
        for name, q in checkpoint.load(folder / "target").items()
        if isinstance(q, mx.MXArray)
    }
    file = folder / "plain" / "model.safetensors"
    tensors = safetensors.torch.load_file(folder / "source" / file.name)
    safetensors.torch.save_file(tensors | values, file, {"format": "pt"})
    return set(values)


def assert_same_model(cls, folder, format, **options):
    torch.manual_seed(0)  # for a new head
    plain = cls.from_pretrained(folder / "plain", dtype="bfloat16")
    torch.manual_seed(0)
    converted = cls.from_pretrained(folder / "target", **options)
    got = tiny.outputs(converted)
    tiny.outputs(plain)  # Some routers change their dtype when they first run.
    expected = plain.state_dict()
    weights = {name: converted.state_dict()[name] for name in expected}
    # compressed-tensors divides where we multiply, which rounds some ties to the next bfloat16.
    torch.testing.assert_close(weights, expected, atol=0, rtol=2**-7 * (format == "nvfp4"))
    plain.load_state_dict(weights)
    torch.testing.assert_close(got, tiny.outputs(plain), atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "format"), CASES)
def test_each_type_of_model(kind, format, tmp_path):
    model = tiny.model(kind).bfloat16()
    assert convert(model, tmp_path, format)
    assert_same_model(type(model), tmp_path, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tied", "dtype"), [(True, torch.float32), (False, torch.float16)])
def test_llama_has_every_linear_layer_converted_but_its_head(tied, dtype, format, tmp_path):
    model = tiny.model("llama", tie_word_embeddings=tied).to(dtype)
    linear = {name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    assert convert(model, tmp_path, format) == {f"{name}.weight" for name in linear - {"lm_head"}}
    assert_same_model(type(model), tmp_path, format)


@pytest.mark.parametrize(
    ("format", "skipped", "has_experts"),
    [
        ("mxfp4", "layers.1.self_attn.q_proj", True),
        ("mxfp4", "layers.1.mlp.experts.2.up_proj", False),
        ("nvfp4", "layers.2.mlp.shared_experts", False),
    ],
)
def test_a_selection_in_a_mixture_of_experts(format, skipped, has_experts, tmp_path):
    model = tiny.model("deepseek_v3", q_lora_rank=None).bfloat16()
    names = convert(model, tmp_path, format, select=lambda name: skipped not in name)
    assert any(".experts." in name for name in names) == has_experts
    assert_same_model(type(model), tmp_path, format)
    dense = transformers.CompressedTensorsConfig(dequantize=True)
    assert_same_model(type(model), tmp_path, format, quantization_config=dense)


def test_a_bare_encoder_loads_under_a_new_head(tmp_path):
    model = transformers.BertModel(tiny.model("bert").config)
    convert(model, tmp_path, "mxfp4", select=lambda name: "layer.1." not in name)
    assert_same_model(transformers.BertForSequenceClassification, tmp_path, "mxfp4")
