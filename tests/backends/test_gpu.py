"""The GPU kernel beyond the shared suite: its lowering, its limits and its own arithmetic."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import DTYPES, assert_same_bytes, lowered, needs_mosaic, normal, rough, under_maxima

import jax_mxquant as mx
from backends.interpreter import interpret
from jax_mxquant._backends import choice
from jax_mxquant._compat import Target
from jax_mxquant._numerics import codec, elements, floats, noise
from jax_mxquant._numerics.scales import e8m0
from jax_mxquant._spec.formats import as_format
from jax_mxquant._spec.requests import Quantize
from jax_mxquant._spec.schemes import Blocks, Scheme

pytestmark = pytest.mark.sampled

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
    x = jax.ShapeDtypeStruct((2, 1, 4, 256), dtype)
    text = lowered(jax.vmap(lambda x: CALLS[call](x, format, backend="gpu"), 0), x, platform="cuda")
    assert text.count("custom_call @mosaic_gpu") == 1


@needs_mosaic
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((65537, 32768), -1),
        ((100, 2880), -1),
        ((8, 128, 64), -1),
        ((32 * 1000003,), -1),
        ((3, 2**22), -1),
        ((4, 2**22), 0),
        ((4096, 128), 0),
        ((4100, 64), 0),
    ],
)
def test_whole_blocks_in_a_row_are_not_padded(shape, axis):
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    quantize = partial(mx.quantize, format="e4m3fn", axis=axis, backend="gpu")
    text = lowered(quantize, x, platform="cuda")
    assert "custom_call @mosaic_gpu" in text
    large = re.findall(r"stablehlo.pad .* high = \[[0, ]*[1-9].* -> tensor<([\dx]+)x", text)
    assert all(np.prod([*map(int, each.split("x"))]) < x.size / 100 for each in large)


@needs_mosaic
@pytest.mark.parametrize(
    ("shape", "axes", "format", "dtype"),
    [
        ((32 * 301,), [(-1,)], "e2m1", jnp.bfloat16),  # a vector, whose last tile overlaps
        ((3, 45), [(-1,)], "e2m1", jnp.float16),
        ((2, 37, 160), [(-1,), (-2,)], "e2m1", jnp.float32),  # a short block in each matrix
        ((5, 64), [(-2, -1)], "e4m3fn", jnp.bfloat16),
    ],
)
def test_every_kind_of_tile_with_x64(shape, axes, format, dtype):
    x, key = rough(shape, dtype), KEY["key"]
    schemes = [Scheme(as_format(format), Blocks(each, 32), "floor", "stochastic") for each in axes]
    with jax.enable_x64():
        got = interpret(Quantize(tuple(schemes)), False, x, noise.seed(key))
    expected = partial(oracle.quantize, x, format, round_mode="stochastic", key_words=key)
    assert_same_bytes(got, [expected(axis=each) for each in axes])


@needs_mosaic
def test_lowers_with_x64():
    dual = partial(mx.quantize_dual, format="e2m1", backend="gpu", **KEY)
    with jax.enable_x64():
        assert "custom_call @mosaic_gpu" in lowered(dual, normal((8, 256)), platform="cuda")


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
        ((10**6, 7), "e2m1", {}, "mostly padding"),
        ((10**4, 1, 128), "e2m1", {"axis": 1}, "mostly padding"),
        ((32, 2**30), "e2m1", {"axis": 0}, "would overflow"),
        ((0, 64), "e2m1", {}, "no empty array"),
    ],
)
def test_limits(shape, format, options, reason):
    with pytest.raises(ValueError, match=f"backend='gpu' cannot run .*{reason}"):
        lowered(
            lambda x: mx.quantize(x, format, backend="gpu", **options),
            jax.ShapeDtypeStruct(shape, jnp.bfloat16),
            platform="cuda",
        )


def test_needs_cuda_and_a_recent_jax(monkeypatch):
    function = partial(mx.quantize, format="e2m1", backend="gpu")
    with pytest.raises(ValueError, match=r"runs on the platform 'cuda' alone, .* for 'cpu'"):
        lowered(function, normal((64, 64)), platform="cpu")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"needs jax 0\.11"):
        lowered(function, normal((64, 64)), platform="cuda")


@needs_mosaic
def test_needs_a_target_of_hopper_or_newer():
    request = Quantize((Scheme(as_format("e2m1"), Blocks((-1,), 32)),))
    choose = partial(choice.choose, "gpu", request, [jax.typeof(normal((64, 64)))])
    for capability in (9.0, 10.0, 12.0, None):
        assert choose(Target(("cuda",), capability=capability)) == "gpu"
    with pytest.raises(ValueError, match=r"needs Hopper or newer; got compute capability 8\.9"):
        choose(Target(("cuda",), capability=8.9))


def test_is_not_chosen_until_checked_on_hardware():
    text = lowered(lambda x: mx.quantize(x, "e4m3fn"), normal((64, 256)), platform="cuda")
    assert "custom_call" not in text


@pytest.fixture
def saturating_cast(monkeypatch):
    """The FP8 cast of a GPU. tests/compiled checks that the compiled kernel has it."""
    cast = codec._hardware_cast

    def saturating(element, value):
        return cast(element, value.clip(-element.largest, element.largest))

    monkeypatch.setattr(codec, "_hardware_cast", saturating)


@needs_mosaic
@pytest.mark.usefixtures("saturating_cast")
@pytest.mark.parametrize("format", oracle.VENDOR_FORMATS)
def test_native_kernel_in_the_interpreter(format):
    x = normal((12, 256), std=100)  # no subnormals, which the interpreter would flush
    x[3, 5], x[9, 32:64] = np.nan, 0
    request = Quantize(tuple(Scheme(as_format(format), Blocks((axis,), 32)) for axis in (-1, -2)))
    expected = [oracle.quantize(x, format, axis=axis) for axis in (-1, -2)]
    assert_same_bytes(interpret(request, True, x), expected)


@pytest.mark.usefixtures("saturating_cast")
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
    draws = oracle.noise(KEY["key"], x.shape).astype(np.float32)
    for round_mode in (*oracle.ROUND_MODES, "stochastic"):
        scheme = Scheme(as_format(format), Blocks((-1,), 32), round_mode=round_mode)
        with np.errstate(all="ignore"):
            bits = x.astype(np.float32).view(np.int32)
            operands = bits, scale.astype(np.int32), draws if round_mode == "stochastic" else None
            codes = codec.encode(scheme, *operands, native=True).astype(np.uint8)
            values = codec.round_trip(scheme, x.dtype, *operands, native=True)
        expected = oracle.codes(x, format, scale, round_mode, KEY["key"])
        assert_same_bytes(
            (codes, values), (expected, oracle.values(expected, format, scale, dtype))
        )
