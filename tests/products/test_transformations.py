"""Products under vmap, in forward mode, and differentiated twice."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

import jax_mxquant as mx
from products.reference import KEY, RECIPES, assert_close, products, reference

pytestmark = pytest.mark.sampled

MATRICES = "mk kn mn k"


def operands(*tokens):
    shapes = (*tokens, 40), (40, 36), (*tokens, 36)
    return [normal(shape, jnp.float32, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("tokens", "depth"), [((70,), 1), ((3, 33), 1), ((2, 32), 1), ((5, 7), 2), ((9, 4), 0)]
)
def test_vmap_and_short_axes_are_the_flat_product(name, tokens, depth):
    x, w, g = operands(*tokens)
    layer = partial(mx.matmul, recipe=RECIPES[name], key=KEY)
    for _ in range(depth):
        layer = jax.vmap(layer, (0, None))
    out, dx, dw = jax.jit(partial(products, layer))(x, w, g)
    expected = reference(x.reshape(-1, 40), w, g.reshape(-1, 36), MATRICES, RECIPES[name])
    assert_close([out.reshape(-1, 36), dx.reshape(-1, 40), dw], expected)


def test_vmap_over_vectors_on_the_right():
    x, w, g = operands(70)
    mapped = jax.vmap(partial(mx.matmul, recipe=mx.MXFP4, key=KEY), (None, 1), 1)
    assert_close(products(mapped, x, w, g), reference(x, w, g, MATRICES, mx.MXFP4))


def test_a_key_for_each_token_costs_no_copy_of_the_weight():
    (x, w, g), keys = operands(70), np.concatenate([KEY[None], jax.random.split(KEY, 69)])
    mapped = jax.vmap(lambda x, w, key: mx.matmul(x, w, recipe=mx.MXFP4, key=key), (0, None, 0))
    got = products(lambda x, w: mapped(x, w, keys), x, w, g)
    assert_close(got, reference(x, w, g, MATRICES, mx.MXFP4))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_gradients_for_each_example_are_those_of_a_loop(name, wrap):
    x, w, g = operands(3, 20)
    layer = wrap(partial(mx.matmul, recipe=RECIPES[name], key=KEY))
    got = jax.vmap(partial(products, layer), (0, None, 0))(x, w, g)
    expected = [reference(x[i], w, g[i], MATRICES, RECIPES[name]) for i in range(3)]
    assert_close(got, list(map(np.stack, zip(*expected, strict=True))))


@pytest.mark.parametrize("name", ["plain", "mxfp8", "mxfp4"])
def test_forward_mode_is_the_transpose_of_reverse_mode(name):
    """But for the rounding of the result's gradient, which is why this g needs none."""
    (x, w, _), (dx, dw, _) = operands(70), [each[::-1] for each in operands(70)]
    recipe = RECIPES[name]
    exact_g = mx.Recipe(
        recipe.forward,
        mx.Product(None, recipe.input_gradient.rhs),
        mx.Product(recipe.weight_gradient.lhs, None, hadamard=recipe.weight_gradient.hadamard),
    )
    g = normal((70, 36), jnp.float32, 3)
    out, x_gradient, w_gradient = reference(x, w, g, MATRICES, exact_g)
    got, tangent = jax.jvp(partial(mx.matmul, recipe=recipe), (x, w), (dx, dw))
    assert_close([got], [out])
    expected = np.vdot(x_gradient, dx) + np.vdot(w_gradient, dw)
    assert np.vdot(tangent, g) == pytest.approx(expected, rel=1e-4)


def two_layers(dot, w):
    x = normal((32, 8), jnp.float32)
    return jnp.square(dot(jnp.tanh(dot(x, w)), w)).mean()


def reverse_twice(function):
    return jax.grad(lambda w: jnp.square(jax.grad(function)(w)).sum())


@pytest.mark.parametrize("twice", [jax.hessian, reverse_twice])
def test_second_derivatives(twice):
    w = normal((8, 8), jnp.float32, 1, std=0.3)
    expected = twice(partial(two_layers, jnp.matmul))(w)
    plain = partial(mx.matmul, recipe=mx.Recipe())
    assert_close([twice(jax.jit(partial(two_layers, plain)))(w)], [expected], 1e-5)
    fine = mx.Product(mx.Quantizer("mxint8"), mx.Quantizer("mxint8"), hadamard=True)
    quantized = partial(two_layers, partial(mx.matmul, recipe=mx.Recipe(fine, fine, fine)))
    assert_close([jax.jit(twice(quantized))(w)], [expected], 0.05)
    with pytest.raises(TypeError, match="to differentiate a gradient, leave no jit"):
        twice(jax.jit(quantized))(w)
