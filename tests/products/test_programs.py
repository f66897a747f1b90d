"""Whole programs, one after another in one process, so that whatever a cache carries over shows.

Every product has the same shapes. All numbers lie on a coarse grid, so sums are exact in any
order, and no rounding can tip the other way.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax

import jax_mxquant as mx
from products.reference import KEY, RECIPES, assert_close, reference

pytestmark = pytest.mark.sampled

SIDE, DEPTH = 32, 3


def on_grid(x):
    return jnp.round(jnp.clip(x, -3, 3) * 16) / 16


@jax.custom_vjp
def snap(x):
    return on_grid(x)


# A rotation leaves the grid, so a gradient is first moved off the ties.
snap.defvjp(lambda x: (on_grid(x), None), lambda _, g: (on_grid(g * np.float32(0.9973)),))

# Each is the product of two matrices.
FRONTS = [
    mx.matmul,
    partial(mx.dot_general, dimension_numbers=(((1,), (0,)), ((), ()))),
    partial(mx.einsum, "mk,kn->mn"),
    lambda a, b, **options: mx.ragged_dot(a, b[None], [SIDE], **options),
    lambda a, b, **options: jax.vmap(lambda row: mx.matmul(row, b, **options))(a),
]


def oracle_matmul(recipe):
    def three(x, w, g):
        results = reference(*map(np.asarray, (x, w, g)), "mk kn mn k", recipe)
        return [jnp.asarray(each, jnp.float32) for each in results]

    @jax.custom_vjp
    def matmul(x, w):
        return three(x, w, jnp.zeros((len(x), w.shape[1])))[0]

    matmul.defvjp(lambda x, w: (matmul(x, w), (x, w)), lambda saved, g: tuple(three(*saved, g)[1:]))
    return matmul


def without(recipe, side):
    """The recipe that is left when the operand on one side is stored."""
    names = "forward", {"lhs": "weight_gradient", "rhs": "input_gradient"}[side]
    steps = {name: dataclasses.replace(getattr(recipe, name), **{side: None}) for name in names}
    return dataclasses.replace(recipe, **steps)


def layer(matmul, on_the_left, x, w):
    return snap(matmul(w, x) if on_the_left else matmul(x, w))


def looped(layer):
    return lambda xs, ws: jnp.stack([layer(x, w) for x, w in zip(xs, ws, strict=True)])


# Each makes a function of two stacks from a layer, and all mean the same as `looped`.
WALKS = [looped, jax.vmap, lambda layer: lambda *both: lax.map(lambda pair: layer(*pair), both)]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
]


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program(seed):
    rng = np.random.default_rng(seed)
    name = ["plain", "mxfp8", "mixed", "mxfp4"][seed % 4]
    x, g, *weights = on_grid(rng.standard_normal((DEPTH + 2, 2, SIDE, SIDE), np.float32))
    inputs = [x, *(w / 4 for w in weights)]
    trained = sorted(rng.permutation(DEPTH + 1)[: rng.integers(1, DEPTH + 2)].tolist())
    stored = [i + 1 not in trained and rng.random() < 0.6 for i in range(DEPTH)]
    sides = rng.integers(2, size=DEPTH)
    fronts, walks, inner, outer = (
        [choices[i] for i in rng.integers(len(choices), size=DEPTH)]
        for choices in (FRONTS, WALKS, WRAPPERS, WRAPPERS)
    )

    def ours(x, *weights):
        for i, w in enumerate(weights):
            matmul = partial(fronts[i], recipe=RECIPES[name], key=KEY)
            w = mx.quantize(w, "e2m3") if stored[i] else w
            x = outer[i](walks[i](inner[i](partial(layer, matmul, sides[i]))))(x, w)
        return (x * g).sum()

    def expected(x, *weights):
        for i, w in enumerate(weights):
            recipe = RECIPES[name]
            if stored[i]:
                w = oracle.fake_quantize(np.asarray(w), "e2m3")
                recipe = without(recipe, "lhs" if sides[i] else "rhs")
            matmul = jnp.matmul if name == "plain" else oracle_matmul(recipe)
            x = looped(partial(layer, matmul, sides[i]))(x, w)
        return (x * g).sum()

    wanted = jax.tree.leaves(jax.value_and_grad(expected, trained)(*inputs))
    step = WRAPPERS[rng.integers(2)](jax.value_and_grad(ours, trained))
    assert_close(jax.tree.leaves(step(*inputs)), wanted)
    assert all(each.any() for each in wanted[1:])
