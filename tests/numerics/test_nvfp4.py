"""NVFP4 against the oracle, byte for byte, and its tensor scale through every transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import DTYPES, assert_same_bytes, every_value, lowered, normal, rough

import jax_mxquant as mx
from jax_mxquant._numerics import division

pytestmark = pytest.mark.sampled

quantize = partial(mx.quantize, format="nvfp4")


def check(x, **options):
    def everything(x):
        q = quantize(x, **options)
        return q, mx.dequantize(q), mx.fake_quantize(x, "nvfp4", **options)

    restored = oracle.fake_quantize(x, "nvfp4", **options)
    expected = [oracle.quantize(x, "nvfp4", **options), restored, restored]
    assert_same_bytes(everything(x), expected)
    assert_same_bytes(jax.jit(everything)(x), expected)
    return everything, expected


@pytest.mark.parametrize("deviation", [1, 3e37])
def test_a_constant_input(deviation):
    x = normal((64, 256), std=deviation)
    everything, expected = check(x)
    assert_same_bytes(jax.jit(lambda: everything(x))(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [-1, -2, (-2, -1)])
def test_many_matrices(dtype, axis):
    """With 16-bit input, quotients often lie on a tie or one step from it."""
    deviations = np.geomspace(1e-4, 1e3, 48)[:, None, None]
    check((normal((48, 32, 128), np.float64) * deviations).astype(dtype), axis=axis)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("round_mode", oracle.ROUND_MODES)
def test_every_value(dtype, round_mode):
    check(every_value(dtype).reshape(-1, 64, 16), round_mode=round_mode)


@pytest.mark.parametrize("seed", range(16))
def test_any_shape_and_options(seed):
    rng = np.random.default_rng(seed)
    ndim = 1 + seed % 4
    shape = tuple(map(int, rng.choice([0, 1, 3, 16, 17, 40][seed % 7 != 6 :], ndim)))
    axis = tuple(map(int, rng.permutation(ndim)[: rng.integers(1, 3)]))
    block_size = int(rng.choice([1, 3, 16, 16, 32]))
    check(rough(shape, DTYPES[seed % 3], seed), axis=axis, block_size=block_size)


def test_a_worked_example():
    x = np.zeros((2, 32), np.float32)
    x[0, :3], x[0, 16], x[1, :2] = [5376, -1000, 1], np.nan, [6, 0.5]
    q = quantize(x)
    assert (q.format, q.block_size, q.scale.dtype) == ("nvfp4", 16, jnp.float8_e4m3fn)
    assert (q.tensor_scale.shape, float(q.tensor_scale)) == ((), 2)
    np.testing.assert_array_equal(oracle.float64(q.scale), [[448, np.nan], [0.5, 1]])
    x[0, :3], x[0, 16:] = [5376, -896, 0], np.nan
    np.testing.assert_array_equal(mx.dequantize(q), x)


@pytest.mark.parametrize("deviation", [1e-30, 0.002, 1e30])
def test_precision_does_not_depend_on_the_deviation(deviation):
    x = normal((128, 512), jnp.float32, std=deviation)
    assert mx.error_report(x, "nvfp4").sqnr_db == pytest.approx(20.44, abs=0.1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_under_every_scale(dtype):
    codes = np.tile(np.arange(16, dtype=np.uint8), (256, 1))
    scale, tensor_scale = np.arange(256, dtype=np.uint8)[:, None], np.float32(31.7)
    each = scale.view(jnp.float8_e4m3fn).astype(np.float32) * tensor_scale

    def decode():  # XLA must not multiply constants in another order.
        q = mx.MXArray(oracle.pack(codes, "e2m1"), scale, "nvfp4", tensor_scale=tensor_scale)
        return mx.dequantize(q, dtype)

    assert_same_bytes([decode(), jax.jit(decode)()], [oracle.nvfp4_values(codes, each, dtype)] * 2)


@pytest.mark.parametrize("divide", [division.in_hardware, division.by_remainder])
def test_division_is_correctly_rounded(divide):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(1, 4, (2, 2**20)).astype(np.float32)
    b *= np.exp2(rng.integers(-60, 60, b.size)).astype(np.float32)
    a[: 2**18] = b[: 2**18] * rng.choice(np.float32([0.25, 0.75, 1, 1.25, 2.5, 3.5]), 2**18)
    a[: 2**18] = (a.view(np.int32)[: 2**18] + rng.integers(-2, 3, 2**18, np.int32)).view(np.float32)
    a[-3:], b[-3:] = [0, 1e-40, 1e-30], [1, 1e-30, 1e30]
    got = jax.jit(divide)(a.view(np.int32), b.view(np.int32))
    assert_same_bytes(got, np.where(a > 1e-38, a / b, 0))


def test_an_accelerator_corrects_its_division():
    texts = [lowered(quantize, normal((4, 32)), platform=each) for each in ("cpu", "cuda")]
    assert ["stablehlo.floor" in text for text in texts] == [False, True]


def test_dual():
    x = rough((2, 40, 50))
    expected = [oracle.quantize(x, "nvfp4", axis=axis) for axis in (-1, -2)]
    assert_same_bytes(mx.quantize_dual(x, "nvfp4"), expected)


def rebuilt(q):
    options = {"axis": q.axis, "dtype": q.dtype, "tensor_scale": q.tensor_scale}
    return mx.MXArray(q.data, q.scale, "nvfp4", shape=q.shape, **options)


@pytest.mark.parametrize("axis", [-1, -2, (-2, -1)])
def test_each_matrix_has_one_tensor_scale(axis):
    x = normal((3, 20, 32))
    q, expected = quantize(x, axis=axis), oracle.nvfp4(x, axis)[2].ravel()
    for read in (lambda q: q.tensor_scale, jax.jit(lambda q: q.mT.tensor_scale)):
        assert_same_bytes(read(q), expected)
    assert_same_bytes([rebuilt(q), jax.jit(rebuilt)(q)], [q, q])
    assert rebuilt(jax.eval_shape(rebuilt, q)).nbytes == q.nbytes
    assert mx.quantize(x, "mxfp4").tensor_scale is None


def test_rows_are_mapped_and_keep_their_tensor_scale():
    x = normal((5, 32))
    assert_same_bytes(jax.vmap(mx.dequantize)(quantize(x)), oracle.fake_quantize(x, "nvfp4"))
    assert quantize(x)[3].tensor_scale == quantize(x).tensor_scale
    apart = jax.vmap(quantize)(x)
    expected = np.stack([oracle.fake_quantize(row, "nvfp4") for row in x])
    assert apart.tensor_scale.shape == (5,)
    assert_same_bytes(mx.dequantize(rebuilt(apart)), expected)
    assert_same_bytes(mx.dequantize(rebuilt(apart.mT)), expected.T)
    assert np.isnan(jax.jit(lambda q: q.tensor_scale)(apart))


DATA, SCALE = np.zeros((2, 16), np.uint8), np.zeros((2, 2), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize([1.0], scale_rule="floor"), ValueError, "scale_rule must be None for"),
        (lambda: mx.Quantizer("nvfp4", scale_rule="rceil"), ValueError, "scale_rule must be None"),
        (lambda: mx.dynamic_mx_quant([1.0], "nvfp4"), ValueError, "dst_type must"),
        (lambda: mx.MXArray(DATA, SCALE, "nvfp4"), ValueError, "tensor_scale must be a float32"),
        (
            lambda: mx.MXArray(DATA, SCALE, 40, tensor_scale=1.0),
            ValueError,
            "must be None for e2m1",
        ),
        (lambda: mx.MXArray(DATA, SCALE, "nvfp4", tensor_scale="1"), TypeError, "got str"),
        (
            lambda: mx.MXArray(DATA, SCALE, "nvfp4", tensor_scale=np.ones(3, "f4")),
            ValueError,
            r"got shape \(3,\)",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("std", [1e-6, 1.0, 1e4])
def test_a_large_array_comes_back(dtype, std):
    x = normal((512, 256), dtype, std=std)
    x[0] = 0
    for got in (mx.dequantize(mx.quantize(x, "nvfp4")), mx.fake_quantize(x, "nvfp4")):
        assert_same_bytes(got, oracle.fake_quantize(x, "nvfp4"))
