import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import assert_same_bytes, normal, rough

import jax_mxquant as mx

pytestmark = pytest.mark.sampled


def test_attributes():
    q = mx.quantize(normal((3, 4, 33), jnp.float16), "mxfp4", axis=2)
    assert (q.shape, q.ndim, q.dtype, q.format) == ((3, 4, 33), 3, jnp.float16, "e2m1")
    assert (q.axis, q.block_size, q.nbytes) == (-1, 32, 12 * 17 + 12 * 2)
    assert (q.data.dtype, q.scale.dtype, q.scale.shape) == (np.uint8, jnp.float8_e8m0fnu, (3, 4, 2))
    assert repr(q) == "MXArray(e2m1[3, 4, 33], blocks of 32 along axis -1, float16)"
    rebuilt = mx.MXArray(q.data, q.scale, 40, dtype=q.dtype, shape=q.shape)
    assert jax.tree.structure(rebuilt) == jax.tree.structure(q)
    assert_same_bytes(rebuilt, q)


@pytest.mark.parametrize("format", ["e4m3fn", "e3m2", "e2m1", "mxint8", "nvfp4"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 64, 96), -1), ((35, 67), -2), ((3, 5, 4), (0, 2))]
)
def test_transpose(format, shape, axis):
    x = rough(shape)
    q = mx.quantize(x, format, axis=axis)
    expected = oracle.fake_quantize(x, format, axis=axis).swapaxes(-1, -2)
    assert_same_bytes(mx.dequantize(q.mT), expected)
    assert_same_bytes(q.mT, oracle.quantize(x.swapaxes(-1, -2), format, axis=q.mT.axis))
    assert_same_bytes(q.mT.mT, q)


@pytest.mark.parametrize(
    "index",
    [
        1,
        -1,
        slice(1, None),
        (2, 0),
        (slice(None), 1),
        None,
        np.array([2, 0]),
        np.array([True, False, True]),
    ],
)
@pytest.mark.parametrize("format", ["e2m1", "nvfp4"])
def test_indexing_leading_axes(index, format):
    x = normal((3, 2, 33))
    got = mx.dequantize(mx.quantize(x, format)[index])
    assert_same_bytes(got, oracle.fake_quantize(x, format)[index])


@pytest.mark.parametrize("index", [(0, 0), (..., 0, 0), 3, -4, np.ones((3, 40), bool)])
def test_bad_indexes(index):
    with pytest.raises(IndexError, match="MXArray"):
        mx.quantize(normal((3, 40, 4)), "e2m1", axis=-2)[index]


def test_iteration_ends():
    assert [row.shape for row in mx.quantize(normal((3, 32)), "e2m1")] == [(32,)] * 3
    with pytest.raises(TypeError, match="no axis before the blocked ones"):
        list(mx.quantize(normal((3, 32)), "e2m1", axis=0))


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1", "mxint8", "nvfp4"])
def test_zeros_like_means_zeros(format):
    zeros = jax.tree.map(jnp.zeros_like, mx.quantize(normal((2, 40)), format))
    assert_same_bytes(mx.dequantize(zeros), np.zeros((2, 40), jnp.bfloat16))


def test_leaves_may_be_anything_until_it_is_used():
    q = jax.tree.map(lambda _: object(), mx.quantize(normal((2, 40)), "e2m1"))
    assert repr(q).startswith("MXArray(e2m1[?]")
    floats = jax.tree.map(lambda leaf: leaf.astype(float), mx.quantize(normal((2, 40)), "e2m1"))
    with pytest.raises(TypeError, match="must be uint8 data and uint8 scale bytes; got float32"):
        mx.dequantize(floats)


def test_mapping_over_a_blocked_axis_is_refused():
    with pytest.raises(ValueError, match="only over the axes before the blocked ones"):
        jax.vmap(mx.dequantize, -1)(mx.quantize(normal((40, 2)), "e4m3fn", axis=0))


@pytest.mark.parametrize("format", ["e5m2", "e1m2"])
def test_from_ascend(format):
    x = rough((2, 70, 98))
    y, scale1, scale2 = mx.dynamic_block_mx_quant(x, format)
    for scale, axis in [(scale1, -1), (scale2, -2)]:
        q = mx.MXArray.from_ascend(y, scale, format, axis=axis)
        assert_same_bytes(mx.dequantize(q), oracle.fake_quantize(x, format, axis=(-2, -1)))
    options = {"axis": 1, "block_size": 96}
    q = mx.MXArray.from_ascend(*mx.dynamic_mx_quant(x, format, **options), format, **options)
    assert_same_bytes(mx.dequantize(q), oracle.fake_quantize(x, format, **options))
    with pytest.raises(ValueError, match=r"scale must have shape \(2, 70, 2, 2\)"):
        mx.MXArray.from_ascend(y, scale2, format)


BYTES, SCALES = np.zeros((2, 16), np.uint8), np.zeros((2, 1), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: mx.MXArray(BYTES, SCALES.T, "e2m1"),
            ValueError,
            r"scale must have shape \(2, 1\)",
        ),
        (
            lambda: mx.MXArray(BYTES, SCALES * 1.0, "e2m1"),
            TypeError,
            "scale must be .* got float64",
        ),
        (lambda: mx.MXArray(BYTES.view("float8_e5m2"), SCALES, "e4m3fn"), TypeError, "data must"),
        (lambda: mx.MXArray(BYTES, SCALES, "e2m1", shape=(2, 30)), ValueError, "shape must"),
        (lambda: mx.MXArray(BYTES, SCALES, "e2m1", dtype=int), TypeError, "dtype must"),
        (lambda: mx.MXArray(BYTES[0], SCALES[0], "e2m1").mT, ValueError, "rank 2 or more"),
        (lambda: mx.MXArray(BYTES, SCALES, "e2m1", shape=64), ValueError, "shape must"),
        (lambda: np.asarray(mx.quantize([1.0], "e2m1")), TypeError, "dequantize"),
        (
            lambda: mx.quantize(mx.quantize([1.0], "e2m1"), "e2m1"),
            TypeError,
            "x must .* got MXArray",
        ),
        (lambda: mx.dequantize(BYTES), TypeError, "q must be an MXArray; got ndarray"),
        (lambda: mx.quantize([1.0], "e9m9"), ValueError, "format must .* got 'e9m9'"),
        (lambda: mx.quantize([1.0], "e2m1", block_size=0), ValueError, "block_size must .* got 0"),
        (lambda: mx.quantize([1.0], "e2m1", block_size=True), ValueError, "block_size must"),
        (lambda: mx.quantize([[1.0]], "e2m1", axis=(1, -1)), ValueError, "different axes"),
        (lambda: mx.quantize([1.0], "e2m1", scale_rule="max6"), ValueError, "scale_rule must"),
        (lambda: mx.quantize([1.0], "e2m1", round_mode="up"), ValueError, "round_mode must"),
        (lambda: mx.quantize_dual([1.0], "e2m1"), ValueError, "rank 2 or more"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_axes_may_be_a_list():
    assert mx.quantize(normal((2, 3, 4)), "e2m1", axis=[2, 0]).axis == (-3, -1)


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1"])
@pytest.mark.parametrize("lengths", [(48, 32), (56, 56), (62, 64, 62)])
@pytest.mark.parametrize("axis", [0, 1])
def test_leaves_joined_after_a_short_block_are_refused(format, lengths, axis):
    parts = [mx.quantize(normal(np.roll([n, 4], axis)), format, axis=axis) for n in lengths]
    for restore in (lambda q: q, lambda q: pickle.loads(pickle.dumps(q))):
        with pytest.raises(ValueError, match=r"last block is short|Mismatch|different pytree"):
            mx.dequantize(jax.tree.map(lambda *e: jnp.concatenate(e, axis), *map(restore, parts)))


@pytest.mark.parametrize(("lengths", "axis"), [((64, 32), -1), ((3, 5), 0)])
def test_leaves_join_after_whole_blocks(lengths, axis):
    xs = [normal((n, 48) if axis == 0 else (2, n)) for n in lengths]
    parts = [mx.quantize(x, "e2m1") for x in xs]
    joined = jax.tree.map(lambda *each: jnp.concatenate(each, axis), *parts)
    assert_same_bytes(mx.dequantize(joined), oracle.fake_quantize(np.concatenate(xs, axis), "e2m1"))


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"axis": (0, 1)}, {"axis": (False, 1.0)}),
        ({"axis": 1}, {"axis": True}),
        ({"block_size": 32}, {"block_size": 32.0}),
    ],
)
def test_a_bad_option_is_refused_after_an_equal_good_one(good, bad):
    mx.quantize(normal((2, 32)), "e2m1", **good)
    with pytest.raises(ValueError, match="must be"):
        mx.quantize(normal((2, 32)), "e2m1", **bad)
