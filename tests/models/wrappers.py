"""Ways in which a weight gets to its product. Each is `function(dot, w, x)`, for w[2, 64, 64]."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name


def equations(function, *arguments):
    """All of them, at any depth."""

    def within(jaxpr):
        for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            yield eqn
            for value in eqn.params.values():
                for each in value if isinstance(value, tuple) else [value]:
                    if hasattr(each, "eqns"):
                        yield from within(each)

    return list(within(jax.make_jaxpr(function)(*arguments)))


def primitives(function, *arguments):
    return [eqn.primitive.name for eqn in equations(function, *arguments)]


@jax.custom_vjp
def tripled_gradient(w):
    return w


tripled_gradient.defvjp(lambda w: (w, None), lambda _, g: (3 * g,))


def scanned(dot, w, x):
    return lax.scan(lambda h, w: (jnp.tanh(dot(h, w)), None), x, w, reverse=True, unroll=2)[0]


def handed_on_by_a_scan(dot, w, x):
    return dot(x, lax.scan(lambda _, w: (None, w.T), None, w)[1][1].T)


def looped(dot, w, x):
    return lax.fori_loop(0, 2, lambda i, h: jnp.tanh(dot(h, w[i])), x)


def mapped_cond(dot, w, x):
    return jax.vmap(lambda row: lax.cond(row[0] > 0, lambda: dot(row, w[0]), lambda: row))(x)


def chosen(dot, w, x):
    return dot(x, lax.cond(x[0, 0] > 0, lambda: w[0], lambda: w[1]))


DIFFERENTIABLE = {
    "slice": lambda dot, w, x: dot(x[:, :32], w[1, 32:, :10]),
    "split": lambda dot, w, x: dot(x, jnp.split(jnp.unstack(w)[1], [6], 1)[1]),
    "reshape": lambda dot, w, x: dot(jnp.tile(x, (1, 2))[:, :64], w.reshape(1, 2, 64, 64)[0, 1]),
    "transpose": lambda dot, w, x: dot(x, w.transpose(2, 0, 1).transpose(1, 2, 0)[0]),
    "cast": lambda dot, w, x: dot(x, w.astype(jnp.bfloat16).astype(jnp.float32)[0]),
    "copy": lambda dot, w, x: dot(x, checkpoint_name(lax.optimization_barrier(w.copy()), "w")[0]),
    "gather": lambda dot, w, x: dot(x, jnp.take(w, jnp.array([1, 0]), axis=0)[0]),
    "jit": lambda dot, w, x: jax.jit(dot)(x, jax.jit(lambda w: w[0])(w)),
    "checkpoint": lambda dot, w, x: jax.checkpoint(dot)(x, w[0]),
    "cond": lambda dot, w, x: lax.cond(x[0, 0] > 0, lambda: dot(x, w[0]), lambda: -dot(x, w[1])),
    "platform": lambda dot, w, x: lax.platform_dependent(
        default=lambda: dot(x, w[0]), tpu=lambda: x
    ),
    "custom": lambda dot, w, x: dot(x, tripled_gradient(w[0])),
    "vmap": lambda dot, w, x: jax.vmap(lambda row: dot(row, w[0]))(x),
    **{each.__name__: each for each in (scanned, handed_on_by_a_scan, looped, chosen)},
}


def while_loop(dot, w, x):
    def step(state):
        return state[0] + 1, jnp.tanh(dot(state[1], w[state[0]]))

    return lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]


def mapped_while_loop(dot, w, x):
    def run(steps, row):
        return lax.fori_loop(0, steps, lambda _, h: jnp.tanh(dot(h, w[0])), row)

    return jax.vmap(run)(jnp.arange(len(x)) % 3, x)


ALL = DIFFERENTIABLE | {each.__name__: each for each in (while_loop, mapped_while_loop)}
