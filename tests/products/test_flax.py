from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from flax import linen as nn
from support import import_nnx, normal

import jax_mxquant as mx

X = normal((10, 40), jnp.float32)


def expected_output(kernel):
    fake = partial(oracle.fake_quantize, format="e4m3fn", scale_rule="rceil")
    return fake(X) @ fake(np.asarray(kernel), axis=0)


def test_linen_dense():
    layer = nn.Dense(8, dot_general=mx.dot_general)
    variables = layer.init(jax.random.key(0), X)
    expected = expected_output(variables["params"]["kernel"])
    np.testing.assert_allclose(layer.apply(variables, X), expected, atol=1e-5)


def test_linen_gets_a_fresh_key_each_step():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            dot = partial(mx.dot_general, recipe=mx.MXFP4, key=self.make_rng("mx"))
            return nn.Dense(8, dot_general=dot)(x)

    variables = Model().init(jax.random.key(0), X)

    @jax.jit
    def gradient(step):
        rngs = {"mx": jax.random.fold_in(jax.random.key(1), step)}
        return jax.grad(lambda v: (Model().apply(v, X, rngs=rngs) ** 2).sum())(variables)

    first, again, second = (gradient(step)["params"]["Dense_0"]["kernel"] for step in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first != second).any()


def test_nnx_linear():
    nnx = import_nnx()
    layer = nnx.Linear(40, 8, dot_general=mx.dot_general, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(layer(X), expected_output(layer.kernel[...]), atol=1e-5)


def test_an_nnx_variable_is_an_array():
    variable = import_nnx().Param(jnp.asarray(X))
    np.testing.assert_array_equal(
        mx.fake_quantize(variable, "e2m1"), oracle.fake_quantize(X, "e2m1")
    )


def test_nnx_gets_a_fresh_key_each_step():
    nnx = import_nnx()

    class Mxfp4Dot(nnx.Module):
        def __init__(self, rngs):
            self.keys = rngs.mx.fork()

        def __call__(self, *args, **kwargs):
            return mx.dot_general(*args, **kwargs, recipe=mx.MXFP4, key=self.keys())

    rngs = nnx.Rngs(0, mx=1)
    layer = nnx.Linear(40, 8, dot_general=Mxfp4Dot(rngs), rngs=rngs)
    gradient = nnx.jit(nnx.grad(lambda layer: (layer(X) ** 2).sum()))
    first, second = (gradient(layer)["kernel"][...] for _ in range(2))
    assert jnp.isfinite(first).all()
    assert (first != second).any()
