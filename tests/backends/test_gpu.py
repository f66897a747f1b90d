"""The GPU kernel beyond the shared suite: its lowering, its limits and its own arithmetic."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import DTYPES, assert_same_bytes, lowered, needs_mosaic, normal, under_maxima

import jax_mxquant as mx
from backends.interpreter import interpret
from jax_mxquant._numerics import codec, elements, floats
from jax_mxquant._numerics.scales import e8m0
from jax_mxquant._spec.formats import as_format
from jax_mxquant._spec.requests import Quantize
from jax_mxquant._spec.schemes import Blocks, Scheme

KEY = {"round_mode": "stochastic", "key": np.uint32([0, 1])}
CALLS = [
    partial(mx.dynamic_block_mx_quant, round_mode="rint"),
    mx.dynamic_mx_quant,
    partial(mx.dynamic_mx_quant, axis=1),
    partial(mx.quantize, scale_rule="even", round_mode="floor"),
    partial(mx.quantize_dual, **KEY),
    partial(mx.fake_quantize, axis=(-2, -1), round_mode="round"),
]


@needs_mosaic
@pytest.mark.parametrize("call", range(len(CALLS)))
@pytest.mark.parametrize("format", oracle.VENDOR_FORMATS)
def test_lowers_to_one_kernel(call, format):
    dtype = DTYPES[(call + oracle.VENDOR_FORMATS.index(format)) % 3]
    x = jax.ShapeDtypeStruct((2, 3, 64, 2880), dtype)
    text = lowered(jax.vmap(lambda x: CALLS[call](x, format, backend="gpu"), 0), x, platform="cuda")
    assert text.count("custom_call @mosaic_gpu") == 1


@needs_mosaic
@pytest.mark.parametrize("shape", [(65537, 32768), (100, 2880), (8, 128, 64)])
def test_whole_blocks_are_not_padded(shape):
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    text = lowered(lambda x: mx.quantize(x, "e2m1", backend="gpu"), x, platform="cuda")
    assert "custom_call @mosaic_gpu" in text
    assert not re.search(r"stablehlo.pad .* high = \[[0, ]*[1-9]", text)


@needs_mosaic
@pytest.mark.parametrize(
    ("shape", "format", "options", "reason"),
    [
        ((64, 64), "e2m3", {}, "e4m3fn, e5m2, e2m1, e1m2, and no e2m3"),
        ((64, 64), "mxint8", {}, "no mxint8"),
        ((64, 64), "nvfp4", {"block_size": 32}, "no nvfp4"),
        ((64, 64), "e2m1", {"block_size": 16}, "block_size 32 only"),
        ((64, 2, 64), "e2m1", {"axis": (0, 2)}, "last two axes only"),
        ((64, 2, 3), "e2m1", {"axis": 0}, "odd last axis"),
        ((100000, 8), "e2m1", {}, "mostly padding"),
        ((0, 64), "e2m1", {}, "no empty array"),
    ],
)
def test_limits(shape, format, options, reason):
    with pytest.raises(ValueError, match=f"backend='gpu' cannot run .*{reason}"):
        lowered(
            lambda x: mx.quantize(x, format, backend="gpu", **options),
            normal(shape),
            platform="cuda",
        )


def test_needs_cuda_and_a_recent_jax(monkeypatch):
    function = partial(mx.quantize, format="e2m1", backend="gpu")
    with pytest.raises(ValueError, match=r"runs on the platform 'cuda' alone, .* for 'cpu'"):
        lowered(function, normal((64, 64)), platform="cpu")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"needs jax 0\.11"):
        lowered(function, normal((64, 64)), platform="cuda")


def test_is_not_chosen_until_checked_on_hardware():
    text = lowered(lambda x: mx.quantize(x, "e4m3fn"), normal((64, 256)), platform="cuda")
    assert "custom_call" not in text


@needs_mosaic
@pytest.mark.parametrize("format", oracle.VENDOR_FORMATS)
def test_native_kernel_in_the_interpreter(format):
    x = normal((64, 256), std=100)  # no subnormals, which the interpreter would flush
    x[3, 5], x[9, 32:64] = np.nan, 0
    request = Quantize((Scheme(as_format(format), Blocks((-1,), 32)),))
    assert_same_bytes(interpret(request, True, x), oracle.quantize(x, format))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", oracle.VENDOR_FORMATS)
def test_native_arithmetic_where_subnormals_are_kept(dtype, format, monkeypatch):
    """NumPy computes as a GPU does, in full IEEE arithmetic, so it stands in for JAX here."""
    for module in (codec, elements, floats, e8m0):
        monkeypatch.setattr(module, "jnp", np)
    for module in (codec, floats):
        monkeypatch.setattr(module, "lax", SimpleNamespace(bitcast_convert_type=np.ndarray.view))
    x = under_maxima(dtype)
    scale = oracle.spread(oracle.scales(x, format), x.shape)
    for round_mode in oracle.ROUND_MODES:
        scheme = Scheme(as_format(format), Blocks((-1,), 32), round_mode=round_mode)
        with np.errstate(all="ignore"):
            bits = x.astype(np.float32).view(np.int32)
            got = codec.encode(scheme, bits, scale.astype(np.int32), native=True)
        assert_same_bytes(got.astype(np.uint8), oracle.codes(x, format, scale, round_mode))
