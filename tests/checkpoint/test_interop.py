"""Other tools agree with us, value for value. These tests need the `interop` extra."""

import warnings

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import assert_same_bytes, normal

import jax_mxquant as mx
from checkpoint.writers import contents
from jax_mxquant import checkpoint

with warnings.catch_warnings(action="ignore"):  # Their import-time warnings are not ours.
    pytest.importorskip("compressed_tensors")
    import safetensors.torch
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

W = normal((48, 128)) * np.exp2(np.arange(-24, 24))[:, None].astype(jnp.bfloat16)
SCHEMES = [
    ("e2m3", "MXFP6A16", "mxfp6-pack-quantized"),
    ("e2m1", "MXFP4A16", "mxfp4-pack-quantized"),
    ("e4m3fn", "MXFP8A16", "mxfp8-quantized"),
]
TORCHAO_DTYPES = {
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": torch.float4_e2m1fn_x2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
}


def to_torch(x):
    return torch.from_numpy(x.astype(np.float32)).bfloat16()


def assert_same_values(ours, theirs):
    np.testing.assert_array_equal(oracle.float64(ours), theirs.double().numpy())


def test_transformers_reads_gpt_oss(tmp_path):
    q = mx.quantize(W.reshape(3, 16, 128), "e2m1")
    checkpoint.save(tmp_path / "model.safetensors", {"up": q})
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    theirs = convert_moe_packed_tensors(stored["up_blocks"], stored["up_scales"])
    assert_same_values(mx.dequantize(q.mT), theirs)


@pytest.mark.parametrize(("format", "preset", "name"), SCHEMES)
def test_compressed_tensors_reads_ours(format, preset, name, tmp_path):
    q = mx.quantize(W, format)
    checkpoint.save(tmp_path / "model.safetensors", {"a.weight": q}, "compressed-tensors")
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    state = {key.removeprefix("a."): tensor for key, tensor in stored.items()}
    compressor = BaseCompressor.get_value_from_registry(name)
    theirs = compressor.decompress(state, preset_name_to_scheme(preset, ["Linear"]))
    assert_same_values(mx.dequantize(q), theirs["weight"])


@pytest.mark.parametrize(("format", "preset", "name"), SCHEMES)
def test_we_read_compressed_tensors(format, preset, name, tmp_path):
    scheme, weight = preset_name_to_scheme(preset, ["Linear"]), to_torch(W)
    groups = weight.reshape(48, 4, 32)
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(name)
    state = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    stored = {f"a.{key}": tensor for key, tensor in state.items()}
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    q = checkpoint.load(tmp_path)["a.weight"]
    assert q.format == format
    assert_same_values(mx.dequantize(q), compressor.decompress(state, scheme)["weight"])


@pytest.mark.parametrize("scale_rule", oracle.SCALE_RULES)
@pytest.mark.parametrize(("format", "dtype"), TORCHAO_DTYPES.items())
def test_torchao_gives_the_same_bytes(format, dtype, scale_rule):
    mode = mx_tensor.ScaleCalculationMode[scale_rule.upper()]
    scale, data = mx_tensor.to_mx(to_torch(W), dtype, 32, mode)
    theirs = [each.view(torch.uint8).numpy() for each in (data, scale)]
    assert_same_bytes(mx.quantize(W, format, scale_rule=scale_rule), theirs)


def test_torchao_decodes_our_nvfp4():
    q = mx.quantize(normal((48, 128), jnp.float32, std=0.02), "nvfp4")
    data, scale = (torch.tensor(np.asarray(each).view(np.uint8)) for each in (q.data, q.scale))
    theirs = nvfp4_tensor.NVFP4Tensor(
        data,
        scale.view(torch.float8_e4m3fn),
        16,
        torch.float32,
        per_tensor_scale=torch.tensor(float(q.tensor_scale)),
    )
    assert_same_values(mx.dequantize(q), theirs.dequantize(torch.float32))


def load_and_save_back(file):
    before, loaded = contents(file), checkpoint.load(file)
    checkpoint.save(file, loaded)
    assert contents(file) == before
    return loaded


def test_we_read_compressed_tensors_nvfp4(file):
    scheme, weight = preset_name_to_scheme("NVFP4A16", ["Linear"]), to_torch(normal((48, 128)))
    groups = weight.reshape(48, 8, 16)
    divisor = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, divisor)
    compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
    state = {"weight": weight, "weight_scale": scale, "weight_global_scale": divisor}
    state = compressor.compress(state, scheme)
    safetensors.torch.save_file({f"a.{key}": tensor for key, tensor in state.items()}, file)
    ours = mx.dequantize(load_and_save_back(file)["a.weight"], jnp.float32)
    theirs = compressor.decompress(state, scheme)["weight"]
    np.testing.assert_allclose(ours, theirs.float().numpy(), rtol=2**-8)  # Theirs is bfloat16.


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(200, 192), (2, 128, 128), (2, 100, 192)])
def test_we_read_torchao(shape, swizzled, file):
    x = torch.tensor(
        normal(shape, np.float32) * np.exp2(np.arange(shape[-2]) % 7, dtype="f4")[:, None]
    )
    theirs = {
        f"{format}.weight": mx_tensor.MXTensor.to_mx(x, dtype, 32, is_swizzled_scales=swizzled)
        for format, dtype in TORCHAO_DTYPES.items()
    }
    for name, scale in {"nvfp4.weight": torch.tensor(0.3), "experts.up": None}.items():
        theirs[name] = nvfp4_tensor.NVFP4Tensor.to_nvfp4(
            x, per_tensor_scale=scale, is_swizzled_scales=swizzled
        )
    tensors, metadata = flatten_tensor_state_dict(theirs | {"e2m1.bias": x[0]})
    safetensors.torch.save_file(tensors, file, metadata)
    loaded = load_and_save_back(file)
    assert loaded.keys() == {*theirs, "e2m1.bias"}
    for name, tensor in theirs.items():
        assert_same_values(mx.dequantize(loaded[name]), tensor.dequantize(torch.float32))
