"""`ragged_dot` is one product for each group."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import lowered, normal

import jax_mxquant as mx
from products.reference import KEY, MIXED, RECIPES, assert_close, products, reference

pytestmark = [pytest.mark.sampled, pytest.mark.usefixtures("small_chunks")]

_TILED = mx.Product(mx.Quantizer("e2m1", tiles=True, block_size=16), mx.Quantizer("e2m1"))
ROTATED = mx.Recipe(_TILED, _TILED, dataclasses.replace(_TILED, hadamard=True))
SIZES = [[40, 0, 1, 70], [0, 0, 0, 0], [3, 33, 16, 78]]


def operands(dtype=jnp.float32):
    shapes = (130, 96), (4, 96, 80), (130, 80)
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def group_by_group(x, w, g, sizes, recipe):
    out, dx, dw = (np.zeros(each.shape) for each in (g, x, w))
    for index, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[index], end)
        out[rows], dx[rows], dw[index] = reference(x[rows], w[index], g[rows], "mk kn mn k", recipe)
    return [out, dx, dw]


def step(recipe, x, w, g, sizes):
    return products(lambda x, w: mx.ragged_dot(x, w, sizes, recipe=recipe, key=KEY), x, w, g)


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda"]], ids=["loops", "lax"])
@pytest.mark.parametrize("recipe", [mx.Recipe(), mx.MXFP8, MIXED, ROTATED])
def test_each_group_is_a_product_of_its_own(recipe, platforms):
    if recipe is ROTATED:
        recipe = dataclasses.replace(recipe, forward=dataclasses.replace(_TILED, hadamard=True))
    function = jax.jit(partial(step, recipe))
    exported = jax.export.export(function, platforms=platforms)(*operands(), np.int32(SIZES[0]))
    for sizes in SIZES:
        x, w, g = operands()
        expected = group_by_group(x, w, g, sizes, recipe)
        x[sum(sizes) :], g[sum(sizes) :] = np.nan, np.nan  # Rows past the last group are not read.
        assert_close(exported.call(x, w, g, np.int32(sizes)), expected)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.exhaustive
def test_stochastic_recipes(name):
    """With one group that has all tokens, the noise is that of the plain product."""
    x, w, g = operands()
    got = step(RECIPES[name], x[:128], w[:1], g[:128], [128])
    assert_close(got, group_by_group(x[:128], w[:1], g[:128], [128], RECIPES[name]))
    expected = group_by_group(x, w, g, SIZES[0], mx.Recipe())
    x[sum(SIZES[0]) :] = 1e30
    for one, other in zip(step(RECIPES[name], x, w, g, SIZES[0]), expected, strict=True):
        assert np.linalg.norm(one - other) < 0.3 * np.linalg.norm(other)


def test_bfloat16():
    x, w, g = operands(jnp.bfloat16)
    got = step(mx.MXFP8, x, w, g, SIZES[0])
    assert [each.dtype for each in got] == [jnp.bfloat16] * 3
    assert_close(got, group_by_group(x, w, g, SIZES[0], mx.MXFP8), 2**-8)


@pytest.mark.parametrize("format", ["e2m1", "e4m3fn", "nvfp4"])
@pytest.mark.parametrize("transposed", [False, True])
def test_stored_experts(format, transposed):
    x, w, g = operands()
    w[1] = np.nan  # It has no tokens, and so spoils nothing.
    dense = oracle.fake_quantize(w, format, axis=1)
    q = mx.quantize(w.mT, format) if transposed else mx.quantize(w, format, axis=1)

    @jax.jit
    def run(x, q, sizes):
        out, pullback = jax.vjp(lambda x: mx.ragged_dot(x, q.mT if transposed else q, sizes), x)
        return out, *pullback(g)

    for sizes in ([40, 0, 1, 70], [1, 0, 1, 1], [1, 0, 5, 1]):
        expected = group_by_group(x, dense, g, sizes, mx.Recipe())[:2]
        assert_close(run(x, q, np.int32(sizes)), expected)


def test_nan_stays_in_its_group():
    x, w, g = operands()
    x[40], w[3, 0, 0] = np.nan, np.nan
    assert_close(step(mx.MXFP8, x, w, g, SIZES[0]), group_by_group(x, w, g, SIZES[0], mx.MXFP8))


def test_vmap_with_shared_experts():
    x, w, g = operands()
    xs, gs, sizes = np.stack([x, x[::-1]]), np.stack([g, -g]), np.int32(SIZES[::2])
    got = products(lambda x, w: jax.vmap(mx.ragged_dot, (0, None, 0))(x, w, sizes), xs, w, gs)
    each = [group_by_group(xs[i], w, gs[i], sizes[i], mx.MXFP8) for i in range(2)]
    out, dx, dw = map(np.stack, zip(*each, strict=True))
    assert_close(got, [out, dx, dw.sum(0)])


def test_forward_mode_and_second_derivatives():
    x, w, _ = operands()

    def derivatives(ragged_dot):
        def loss(x, w):
            return jnp.sin(ragged_dot(x, w, np.int32(SIZES[0])) / 8).sum()

        def penalty(x, w):
            return sum(jnp.square(each).sum() for each in jax.grad(loss, (0, 1))(x, w))

        return *jax.jvp(jax.grad(loss, (0, 1)), (x, w), (x, w))[1], *jax.grad(penalty, (0, 1))(x, w)

    got = jax.jit(lambda: derivatives(partial(mx.ragged_dot, recipe=mx.Recipe())))()
    members = np.repeat(np.eye(5, 4, dtype=np.float32), [*SIZES[0], 19], 0)
    assert_close(got, derivatives(lambda x, w, _: jnp.einsum("mk,gkn,mg->mn", x, w, members)), 1e-5)


def test_an_accelerator_gets_xlas_own():
    text = lowered(partial(step, mx.MXFP8), *operands(), np.int32(SIZES[0]), platform="cuda")
    assert "stablehlo.while" not in text


X, W = np.ones((4, 2), np.float32), np.ones((2, 2, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, W, [1, 1, 1]), ValueError, r"got \(4, 2\), \(2, 2, 3\) and \(3,\)"),
        ((X, W[0], [1, 1]), ValueError, r"\[M, K\], \[G, K, N\] and \[G\]"),
        ((X, W, [1.0, 1.0]), TypeError, "group_sizes must be an array of integers"),
        ((X, W, [3, 2]), ValueError, r"at most the 4 rows of lhs; got \[3, 2\]"),
        ((X, W, [-1, 2]), ValueError, "must not be negative"),
        ((None, W, [1, 2]), TypeError, "lhs must be an array"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        mx.ragged_dot(*arguments)


def test_no_tokens():
    x, w, g = operands()
    assert_close(step(mx.MXFP4, x[:0], w, g[:0], [0] * 4), [g[:0], x[:0], 0 * w])
