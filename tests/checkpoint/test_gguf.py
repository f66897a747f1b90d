"""Files that the gguf package writes, against its own dequantizer."""

import json
import sys

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from support import assert_same_bytes

import jax_mxquant as mx
from checkpoint.writers import MATRIX, STACK, assert_values
from jax_mxquant import checkpoint

MXFP4 = gguf.quantize(STACK, Kind.MXFP4)
# The package does not quantize to NVFP4. Any bytes will do, if no scale has a sign.
NVFP4 = np.random.default_rng(0).integers(256, size=(2, 16, 3, 36), dtype=np.uint8)
NVFP4[..., :4] %= 128
NVFP4[0, 0, 0, :2] = 0, 0x7F
NVFP4 = NVFP4.reshape(2, 16, -1)


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("tokens", ["a", "é"])
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def model(tmp_path):
    tensors = {
        "experts.weight": (MXFP4, Kind.MXFP4),
        "experts.bias": (MATRIX[0], None),
        "up.weight": (NVFP4, Kind.NVFP4),
        "up.scale": (np.float32([0.25, 8]), None),
        "down.weight": (NVFP4[0], Kind.NVFP4),
        "half": (gguf.quantize(MATRIX, Kind.BF16), Kind.BF16),
        "other.weight": (gguf.quantize(MATRIX, Kind.Q8_0), Kind.Q8_0),
    }
    return write(tmp_path / "model.gguf", tensors)


def assert_model(tensors):
    assert_values(tensors["experts.weight"], gguf.dequantize(MXFP4, Kind.MXFP4))
    unscaled = gguf.dequantize(NVFP4, Kind.NVFP4)
    assert_values(tensors["up.weight"], unscaled * np.float32([[[0.25]], [[8]]]))
    assert_values(tensors["down.weight"], unscaled[0])
    assert tensors["half"].dtype == jnp.bfloat16
    assert_same_bytes(
        [tensors[name] for name in ("experts.bias", "half", "other.weight")],
        [MATRIX[0], MATRIX.astype(jnp.bfloat16), gguf.quantize(MATRIX, Kind.Q8_0)],
    )
    assert len(tensors) == 6


def test_a_model_loads_and_saves_as_safetensors(model, file):
    loaded = checkpoint.load(model)
    assert_model(loaded)
    assert loaded.metadata["general.architecture"] == "llama"
    assert json.loads(loaded.metadata["tokens"]) == ["a", "é"]
    assert json.loads(loaded.metadata["gguf.tensor_types"])["other.weight"] == "Q8_0"
    assert checkpoint.inspect(model)["up.weight"].shape == (2, 16, 192)
    checkpoint.save(file, loaded)
    assert_model(checkpoint.load(file))
    with pytest.raises(ValueError, match="path must name a safetensors file"):
        checkpoint.save(model, loaded)


def test_a_split_inside_a_unit_of_four_blocks(model):
    def sharding(name, shape):
        spec = jax.P(*[None] * (len(shape) - 1), "x")
        return jax.NamedSharding(jax.make_mesh((2,), ("x",)), spec)

    assert_model(checkpoint.load(model, sharding=sharding))


def test_the_largest_scale_is_a_number(tmp_path):
    block = np.uint8([[255, 0x91, *[0] * 15]])
    path = write(tmp_path / "a.gguf", {"w": (block, Kind.MXFP4)})
    got = mx.dequantize(checkpoint.load(path)["w"], jnp.float32)
    np.testing.assert_array_equal(got, gguf.dequantize(block, Kind.MXFP4))


def test_shards(tmp_path):
    tensors = {"up.weight": (NVFP4[0], Kind.NVFP4), "up.scale": (np.float32([2]), None)}
    write(tmp_path / "model.gguf", tensors, split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    assert_values(checkpoint.load(tmp_path)["up.weight"], 2 * gguf.dequantize(NVFP4[0], Kind.NVFP4))
    assert_same_bytes(checkpoint.load(first)["up.weight"], NVFP4[0])
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name} is missing"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("length", [0, 3, 30, 200, -100])
def test_a_cut_file(length, model):
    model.write_bytes(model.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"model\.gguf is truncated"):
        checkpoint.load(model)


def test_the_missing_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ModuleNotFoundError, match="pip install gguf"):
        checkpoint.load(model)
