"""Every backend against the float64 oracle, byte for byte."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import (
    DTYPES,
    assert_same_bytes,
    block,
    every_value,
    normal,
    rough,
    skip_if_refused,
    under_maxima,
)

import jax_mxquant as mx

pytestmark = pytest.mark.sampled


def check(x, format, backend, **options):
    with skip_if_refused(backend):
        q = mx.quantize(x, format, backend=backend, **options)
    assert_same_bytes(q, oracle.quantize(x, format, **options))
    return q


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_value_as_a_maximum(dtype, format, backend):
    values = every_value(dtype)
    x = values[:, None]  # short blocks, of one element
    for scale_rule in oracle.SCALE_RULES:
        if backend != "xla":
            if scale_rule != ("rceil" if format == "e4m3fn" else "floor"):
                continue  # The kernels call the same rule, or have only these.
            x = np.zeros((values.size, 32), dtype)
            x[np.arange(values.size), np.arange(values.size) % 32] = values
        check(x, format, backend, scale_rule=scale_rule)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dst_type_max", [6, 7])
def test_every_value_as_a_maximum_of_scale_alg_2(dtype, dst_type_max, backend):
    x = np.repeat(every_value(dtype)[:, None], 32, -1)
    options = {"scale_alg": 2, "dst_type_max": dst_type_max}
    with skip_if_refused(backend):
        got = mx.dynamic_mx_quant(x, "e2m1", backend=backend, **options)
    assert_same_bytes(got, oracle.dynamic_mx_quant(x, "e2m1", **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_value_as_an_element(dtype, format, backend):
    x = under_maxima(dtype)
    modes = oracle.ROUND_MODES if backend == "xla" or format == "e2m1" else ["rint"]
    for round_mode in modes:
        check(x, format, backend, round_mode=round_mode)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_value_there_and_back(dtype, format):
    x = under_maxima(dtype)
    got = mx.fake_quantize(x, format, scale_rule="rceil")
    assert_same_bytes(got, oracle.fake_quantize(x, format, scale_rule="rceil"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("round_mode", [*oracle.ROUND_MODES, "stochastic"])
@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", "e2m1", "mxint8"])
def test_there_and_back_with_no_extreme_block(dtype, round_mode, format):
    """Such an array takes a shorter way. It still has subnormals and a block of zeros."""
    x = under_maxima(dtype).reshape(-1, 32)
    top = np.abs(oracle.float64(x)).max(-1)
    x = x[(top > 2.0**-60) & (top < float(jnp.finfo(dtype).max) / 4)][::4]
    x[0], x[1:, 5] = -0.0, -jnp.finfo(dtype).smallest_subnormal
    options = {"round_mode": round_mode, "scale_rule": "rceil"}
    key = np.uint32([0, 7]) if round_mode == "stochastic" else None
    expected = oracle.fake_quantize(x, format, key_words=key, **options)
    assert_same_bytes(mx.fake_quantize(x, format, key=key, **options), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_code_under_every_scale(dtype, format):
    positive = np.arange(len(oracle.elements(format)))
    codes = np.concatenate([positive, positive + 2 ** (oracle.FORMATS[format][0] - 1)])
    codes = np.arange(256) if format == "mxint8" else codes
    codes = np.tile(codes.astype(np.uint8), (256, 1))
    scale = np.arange(256, dtype=np.uint8)[:, None]
    q = mx.MXArray(oracle.pack(codes, format), scale, format, block_size=256)
    assert_same_bytes(mx.dequantize(q, dtype), oracle.values(codes, format, scale, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_the_short_way_for_large_arrays(dtype, format):
    """It is chosen for a whole array, so each scale gets one of its own."""
    bits, count = oracle.FORMATS[format][0], len(oracle.elements(format))
    codes = np.resize(np.arange(2**bits, dtype=np.uint8), (512, 256))
    is_finite = (codes[0] % 2 ** (bits - 1) < count) | (format == "mxint8")
    data = oracle.pack(codes, format)
    for byte in range(256):
        q = mx.MXArray(data, np.full((512, 1), byte, np.uint8), format, block_size=256)
        got = np.asarray(mx.dequantize(q, dtype))[0]
        assert_same_bytes(
            got[is_finite], oracle.values(codes[0, is_finite], format, np.uint8(byte), dtype)
        )
        assert_same_bytes(got, mx.dequantize(q[:1], dtype)[0])  # NaN has the same bits too.


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0, 127, 254])
def test_nan_and_infinity_codes_keep_their_meaning(dtype, scale):
    def decoded(codes, format):
        q = mx.MXArray(np.uint8(codes), np.uint8([scale]), format)
        return oracle.float64(mx.dequantize(q, dtype))

    np.testing.assert_array_equal(decoded([0x7F, 0xFF], "e4m3fn"), [np.nan, np.nan])
    np.testing.assert_array_equal(
        decoded([0x7C, 0xFC, 0x7D, 0x7F, 0xFE], "e5m2"), [np.inf, -np.inf, np.nan, np.nan, np.nan]
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_shape_and_options(seed):
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 5)
    lengths = [0, 1, 2, 3, 7, 31, 32, 33, 64, 70, 130][seed % 10 != 0 : 14 - 2 * ndim]
    shape = tuple(map(int, rng.choice(lengths, ndim)))
    axes = tuple(map(int, rng.permutation(ndim)[: rng.integers(1, 3)]))
    format = str(rng.choice(list(oracle.FORMATS)))
    options = {
        "axis": axes if len(axes) == 2 else axes[0] - ndim * (seed % 2),
        "block_size": int(rng.choice([1, 2, 3, 16, 32, 32, 32, 37, 48, 64, 1000])),
        "scale_rule": str(rng.choice(oracle.SCALE_RULES)),
        "round_mode": str(rng.choice(oracle.ROUND_MODES)),
    }
    x = rough(shape, DTYPES[seed % 3], seed)
    q = check(x, format, "xla", **options)
    assert (q.shape, q.dtype, q.format) == (shape, x.dtype, format)
    expected = oracle.fake_quantize(x, format, **options)
    assert_same_bytes([mx.dequantize(q), mx.fake_quantize(x, format, **options)], [expected] * 2)


@pytest.mark.parametrize(
    ("shape", "axis", "format", "dtype"),
    [
        ((2, 3, 2880), -1, "e2m1", jnp.bfloat16),
        ((45, 330), -1, "e5m2", jnp.float32),
        ((5, 16, 64), -1, "e4m3fn", jnp.float16),
        ((77,), 0, "e1m2", jnp.bfloat16),
        ((2, 70, 290), -2, "e2m1", jnp.float16),
        ((40, 3, 10), 0, "e1m2", jnp.float32),
        ((2, 40, 3, 5), 1, "e4m3fn", jnp.bfloat16),
        ((2, 70, 290), (-2, -1), "e4m3fn", jnp.bfloat16),
        ((33, 35), (1, 0), "e2m1", jnp.float32),
    ],
)
def test_each_walk_through_memory(shape, axis, format, dtype, backend):
    x = rough(shape, dtype, seed=len(shape))
    check(x, format, backend, axis=axis)
    got = mx.fake_quantize(x, format, axis=axis, backend=backend)
    assert_same_bytes(got, oracle.fake_quantize(x, format, axis=axis))


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1"])
def test_dual_is_rows_then_columns(format, backend):
    x = rough((2, 70, 290), seed=1)
    rows, columns = mx.quantize_dual(x, format, backend=backend)
    assert (rows.axis, columns.axis) == (-1, -2)
    assert_same_bytes([rows, columns], [oracle.quantize(x, format, axis=axis) for axis in (-1, -2)])


@pytest.mark.parametrize(
    ("values", "dtype", "format", "rule", "scale", "restored"),
    [
        ([0], jnp.bfloat16, "e4m3fn", "floor", 0, [0]),
        ([2**-120, 2**-121], jnp.bfloat16, "e4m3fn", "floor", 0, [2**-120, 2**-121]),
        ([2**-133], jnp.bfloat16, "e4m3fn", "floor", 0, [2**-133]),
        ([8192, 1024], jnp.float32, "e2m1", "floor", 138, [8192, 1024]),
        ([8 - 2**-21, 1], jnp.float32, "e2m1", "floor", 127, [6, 1]),
        ([500], jnp.float32, "e4m3fn", "floor", 127, [448]),
        ([61440], jnp.float32, "e5m2", "floor", 127, [57344]),
        ([-65504], jnp.float16, "e4m3fn", "rceil", 135, [-65504]),
        ([6, 1.3], jnp.float32, "e2m1", "floor", 127, [6, 1.5]),
        ([1, -(2**-30)], jnp.bfloat16, "e2m1", "floor", 125, [1, -0.0]),
    ],
)
def test_corners(values, dtype, format, rule, scale, restored, backend):
    x, options = block(values, dtype), {"scale_rule": rule, "backend": backend}
    q = mx.quantize(x, format, **options)
    fused = jax.jit(lambda x: mx.fake_quantize(x, format, **options))(x)
    assert_same_bytes(
        [q.scale, mx.dequantize(q), fused], [np.uint8([scale]), *[block(restored, dtype)] * 2]
    )


def test_fp4_ties_and_nibble_order(backend):
    x = np.stack([block([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]), block([0.5, 6])])
    data = np.asarray(mx.quantize(x, "e2m1", backend=backend).data)
    assert bytes(data[0, :4]) == bytes.fromhex("07224466")
    assert data[1, 0] == 0x71


@pytest.mark.parametrize("special", [np.nan, -np.inf])
def test_one_special_value_spoils_only_its_block(special, backend):
    x = np.ones((1024, 1024), np.float32)
    x[700, 45] = special
    q = mx.quantize(x, "e2m1", backend=backend)
    x[700, 32:64] = np.nan
    np.testing.assert_array_equal(mx.dequantize(q), x)
    assert not np.asarray(q.data)[700, 16:32].any()


def test_small_float16_weights_keep_their_precision(backend):
    x = normal((64, 256), jnp.float16, std=0.02)
    error = oracle.float64(mx.fake_quantize(x, "e2m1", backend=backend)) - oracle.float64(x)
    assert 10 * np.log10(np.sum(oracle.float64(x) ** 2) / np.sum(error**2)) == pytest.approx(
        18.8, abs=0.2
    )


def test_fused_input_is_rounded_before_it_is_quantized():
    a, b = normal((64, 256), seed=1), normal((64, 256), seed=2)
    got = jax.jit(lambda a, b: mx.quantize(a * b, "e4m3fn"))(a, b)
    assert_same_bytes(got, oracle.quantize(a * b, "e4m3fn"))


@pytest.mark.parametrize("axis", [-1, 0, (0, 1)])
@pytest.mark.parametrize("block_size", [10**9 + 7, 2**70])
def test_memory_follows_the_array_and_not_the_block_size(axis, block_size):
    x = normal((5, 71))

    def there_and_back(x):
        return mx.dequantize(mx.quantize(x, "e2m1", axis=axis, block_size=block_size))

    compiled = jax.jit(there_and_back).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * x.nbytes
    assert_same_bytes(compiled(x), oracle.fake_quantize(x, "e2m1", axis=axis, block_size=71))


@pytest.mark.skipif(not os.environ.get("TEST_HUGE"), reason="needs 8 GB; set TEST_HUGE=1")
def test_more_than_two_to_the_31_elements(backend):
    if backend in ("interpreter", "double"):
        pytest.skip("would take hours")
    q = mx.quantize(jnp.ones((65537, 32768), jnp.bfloat16), "e4m3fn", backend=backend)
    assert (np.asarray(q.scale)[-1].view(np.uint8) == 119).all()
    assert (oracle.float64(np.asarray(q.data)[-1]) == 256).all()
