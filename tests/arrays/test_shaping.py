"""Each way to shape an MXArray gives what NumPy makes of the oracle's values."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import NamedSharding
from numpy import s_
from support import assert_same_bytes, make_mesh, normal

import jax_mxquant as mx

pytestmark = pytest.mark.sampled

formats = pytest.mark.parametrize("format", ["e4m3fn", "e2m1", "nvfp4"])


def stored(shape, format, axis=-1, seed=0, **options):
    """An MXArray whose blocks and matrices all differ in size, and its values."""
    x = normal(shape, jnp.float32, seed) * 4 ** normal(shape, jnp.float32, seed + 9)
    x = x.astype(jnp.bfloat16)
    options |= {"axis": axis, "block_size": 32}
    return mx.quantize(x, format, **options), oracle.fake_quantize(x, format, **options)


def assert_values(q, expected):
    assert_same_bytes(mx.dequantize(q), expected)
    if q.format in ("e2m1", "nvfp4") and q.shape[-1] % 2:
        assert not (np.asarray(q.data)[..., -1] >> 4).any()


@formats
@pytest.mark.parametrize(
    ("axis", "order"),
    [(-1, (1, 0, 2)), (-1, (2, 0, 1)), (1, (1, 2, 0)), (0, None), ((1, 2), (2, 0, -2))],
)
def test_transpose(format, axis, order):
    q, values = stored((3, 40, 35), format, axis)
    assert_values(q.transpose(order), values.transpose(order))
    assert_values(q.transpose(*order or ()), values.transpose(order))


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize(("format", "columns"), [("mxint8", 170), ("e4m3fn", 256), ("e2m1", 512)])
def test_a_large_array_is_transposed_in_words(order, format, columns):
    q, values = stored((8, 200, columns), format)
    assert_values(q.transpose(order), values.transpose(order))


def test_attributes_of_a_jax_array():
    q, values = stored((3, 4, 33), "e2m1")
    assert (q.size, len(q), q.sharding) == (396, 3, jnp.zeros(1).sharding)
    assert_values(q.T, values.T)


@formats
@pytest.mark.parametrize(
    ("shape", "axis", "new"),
    [
        ((3, 2, 33), -1, (6, -1)),
        ((6, 128), -1, (2, 3, 2, 64)),
        ((2, 64), -1, (2, 64, 1)),
        ((2, 64), -1, (2, 2, 32, 1, 1)),
        ((64, 6), 0, (2, 32, 2, 3)),
        ((40, 3, 4), 0, (1, 40, 12)),
        ((64, 2, 2), 0, (64, 4, 1)),
        ((2, 64), -1, (128,)),
        ((2, 64, 96), (1, 2), (2, 2, 32, 3, 32)),
        ((0, 64), -1, (0, 2, 32)),
    ],
)
def test_reshape(format, shape, axis, new):
    q, values = stored(shape, format, axis)
    assert_values(q.reshape(new), values.reshape(new))


@pytest.mark.parametrize(
    ("shape", "axis", "new"),
    [((2, 64), -1, (8, 16)), ((2, 40), -1, (80,)), ((64, 6), 0, (384,)), ((1,), 0, ())],
)
def test_a_reshape_that_cuts_blocks_is_refused(shape, axis, new):
    with pytest.raises(ValueError, match="block"):
        stored(shape, "e2m1", axis)[0].reshape(new)


INDEXES = [
    (-1, s_[..., 32:64]),
    (-1, s_[1, ::-2, 64:]),
    (-1, s_[..., None]),
    (-1, s_[[2, 0], :, :0]),
    (-1, s_[np.array([[2], [0]]), np.array([1, 69, -1])]),
    (-1, s_[:, np.arange(70) % 3 == 1]),
    (-2, s_[..., 5]),
    (-2, s_[..., -1]),
    (-2, s_[..., 3:8]),
    (-2, s_[..., 4:]),
    (-2, s_[..., 8:2:-3]),
    (-2, s_[1, 32:64, [4, 5, 0]]),
    (-2, s_[:, :, [4, 5, 0]]),
    (-2, s_[[2, 0], :, 3]),
    (0, s_[:, [1, 2], ..., [4, 5]]),
    (0, s_[:, 4, None, 2:6]),
    ((1, 2), s_[True, 2, 64:, :32]),
]


@formats
@pytest.mark.parametrize(("axis", "index"), INDEXES, ids=str)
def test_index(format, axis, index):
    q, values = stored((3, 70, 67), format, axis)
    assert_values(q[index], values[index])


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1"])
@pytest.mark.parametrize(("axis", "index"), INDEXES, ids=str)
def test_set(format, axis, index):
    (q, values), (other, new) = (stored((3, 70, 67), format, axis, seed) for seed in (0, 1))
    values[index] = new[index]
    assert_values(q.at[index].set(other[index]), values)


@formats
@pytest.mark.parametrize(("axis", "index"), [(-1, s_[:, 5]), (-2, s_[..., 5]), (-1, s_[1:])])
def test_set_quantizes_floats_without_saturating(format, axis, index):
    q, values = stored((3, 40, 35), format, axis)
    x = np.clip(normal(values[index].shape, jnp.float32, 1, std=8), -7.9, 7.9)
    options = {"block_size": 32, "scale_rule": None if format == "nvfp4" else "rceil"}
    values[index] = oracle.fake_quantize(x, format, jnp.bfloat16, **options)
    assert_values(q.at[index].set(x), values)


@formats
def test_set_broadcasts(format):
    (q, values), (row, new) = stored((3, 4, 40), format), stored((1, 1, 1, 40), format, seed=1)
    values[1], values[:, 2] = new, 0
    assert_values(q.at[1].set(row).at[:, 2].set(0), values)


@formats
@pytest.mark.parametrize("tokens", [1, -1])
def test_a_cache_is_filled_token_by_token(format, tokens):
    shape, axis = ((2, 5, 32), -1) if tokens == 1 else ((2, 32, 5), -2)
    q, values = stored(shape, format, axis)

    def write(cache, place):
        index = s_[:, place] if tokens == 1 else s_[..., place]
        return cache.at[index].set(q[index]), None

    # A place out of range is dropped, as for a JAX array.
    places = jnp.array([3, 0, -1, 5, 1, 2, 99])
    assert_values(jax.lax.scan(write, jax.tree.map(jnp.zeros_like, q), places)[0], values)


@formats
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_donated_cache_is_updated_in_place(format, axis):
    def write(cache, place, x):
        return cache.at[s_[:, place] if axis == -1 else s_[..., place]].set(x)

    shape = (4, 4096, 64) if axis == -1 else (4, 64, 4096)
    cache = jax.eval_shape(lambda: mx.quantize(jnp.zeros(shape), format, axis=axis))
    program = jax.jit(write, donate_argnums=0).lower(cache, 3, normal((4, 64))).compile()
    assert program.memory_analysis().alias_size_in_bytes == cache.nbytes
    assert program.memory_analysis().temp_size_in_bytes < cache.nbytes / 50


@pytest.mark.parametrize("index", [s_[:, 3], s_[:, 16:], s_[:, :40], s_[:, ::2], s_[:, [0]]])
def test_an_index_that_cuts_blocks_is_refused(index):
    q, _ = stored((2, 64), "e4m3fn")
    for use in (lambda: q[index], lambda: q.at[index].set(0)):
        with pytest.raises(IndexError, match=r"along axis 1 .* a slice of whole blocks"):
            use()


@formats
@pytest.mark.parametrize(
    ("blocked", "axis", "shapes"),
    [
        (-1, 0, [(2, 33), (3, 33)]),
        (0, -1, [(40, 3), (40, 4), (40, 2)]),
        (0, 1, [(40, 4), (40, 3)]),
    ],
)
def test_concatenate(format, blocked, axis, shapes):
    arrays, values = zip(*(stored(s, format, blocked, s[axis]) for s in shapes), strict=True)
    assert_values(mx.concatenate(arrays, axis), np.concatenate(values, axis))


@formats
def test_concatenate_along_blocks(format):
    q, values = stored((3, 97), format)
    assert_values(mx.concatenate([q[:, :64], q[:, 64:]], 1), values)
    with pytest.raises(ValueError, match="whose last block is short"):
        mx.concatenate([q, q], 1)


@formats
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack(format, axis):
    arrays, values = zip(*(stored((35, 33), format, (0, 1), s) for s in range(3)), strict=True)
    assert_values(mx.stack(arrays, axis), np.stack(values, axis))


def test_different_tensor_scales_are_never_joined():
    (q, _), (other, _) = (stored((2, 2, 64), "nvfp4", seed=seed) for seed in (0, 1))
    for join in (
        lambda a, b: mx.concatenate([a, b], -1),
        lambda a, b: a.reshape(-1),
        lambda a, b: a.at[..., :32].set(b[..., :32]),
    ):
        for run in (join, jax.jit(join)):
            with pytest.raises(ValueError, match="tensor scales"):
                run(q, other)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: q.transpose(0, 0), ValueError, "axes must name each"),
        (lambda q: q.reshape(3, -1), ValueError, r"shape must hold the 128 values"),
        (lambda q: q[0, :, 0], IndexError, "each of the 2 axes"),
        (lambda q: q.at[2].set(0), IndexError, "out of range"),
        (lambda q: q.at[0].set(np.arange(64)), TypeError, "value must be"),
        (lambda q: q.at[0].set(normal(63)), ValueError, "broadcast"),
        (lambda q: q.at[:].set(stored((2, 64), "e1m2")[0]), ValueError, "value must be"),
        (lambda q: q.at[:].set(stored((2, 64), "e2m1", 0)[0]), ValueError, "value must be"),
        (lambda q: q.at[:].set(stored((2, 1), "e2m1")[0]), ValueError, "broadcast"),
        (lambda q: jax.jit(lambda i: q[i : i + 1])(0), IndexError, "static bounds"),
        (lambda q: mx.stack([]), ValueError, "one or more"),
        (lambda q: mx.stack([q, normal((2, 64))]), TypeError, "MXArrays; got"),
        (lambda q: mx.stack([q, stored((2, 63), "e2m1")[0]]), ValueError, "same shape"),
        (lambda q: mx.concatenate([q, stored((2, 63), "e2m1")[0]]), TypeError, "shapes"),
        (lambda q: mx.concatenate([q, stored((2, 64), "e1m2")[0]]), ValueError, "one format"),
        (lambda q: mx.concatenate([q], 2), ValueError, "axis must"),
        (lambda q: stored((2, 64), "nvfp4")[0].to_ascend(), ValueError, "no tensor scale"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(stored((2, 64), "e2m1")[0])


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1"])
@pytest.mark.parametrize("axis", [-1, 0, (-2, -1)])
def test_to_ascend(format, axis):
    x = normal((70, 2, 98))
    if axis == (-2, -1):
        expected = oracle.dynamic_block_mx_quant(x, format)[:2]
    else:
        expected = oracle.dynamic_mx_quant(x, format, axis)
    assert_same_bytes(mx.quantize(x, format, axis=axis).to_ascend(), expected)


@formats
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_shaping_keeps_the_sharding(format, kind):
    def shaped(q, join):
        return join([q, q[:, ::-1]], 1).reshape(4, 2, 6, 64).transpose(1, 0, 3, 2)[1]

    (_, values), mesh = stored((4, 6, 64), format), make_mesh(kind)
    with jax.set_mesh(mesh):
        x = jax.device_put(values, jax.P("a", None, "b"))
        q = mx.quantize(x, format, block_size=32)
        got = jax.jit(lambda q: shaped(q, mx.concatenate))(q)
        assert got.sharding.is_equivalent_to(NamedSharding(mesh, jax.P("a", "b", None)), 3)
        assert_values(got, shaped(oracle.fake_quantize(values, format, block_size=32), np.concat))


def test_shaping_under_vmap_and_export():
    q, values = stored((3, 4, 64), "e2m1")
    rows = jnp.array([2, 0, 3])
    assert_values(
        jax.vmap(lambda q, i: q[i].reshape(2, 32))(q, rows),
        values[range(3), rows].reshape(3, 2, 32),
    )
    (n,) = jax.export.symbolic_shape("n")
    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((n, *leaf.shape[1:]), leaf.dtype), q)
    program = jax.export.export(jax.jit(lambda q: q[:, 1:, 32:].reshape(-1, 32)))(types)
    assert_values(program.call(q), values[:, 1:, 32:].reshape(-1, 32))


def test_shaping_does_not_hide_a_missing_derivative():
    q, _ = stored((2, 64), "e4m3fn")

    def total(data):
        return mx.dequantize(jax.tree.unflatten(tree, [data, scale]).at[0].set(1.0).T).sum()

    (data, scale), tree = jax.tree.flatten(q)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(total)(data)
