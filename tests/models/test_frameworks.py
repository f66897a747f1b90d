"""Unedited models, against the same ones edited by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from products.reference import assert_close
from support import import_nnx, normal

import jax_mxquant as mx

TOKENS = np.random.default_rng(0).integers(50, size=(2, 32))
X = jnp.asarray(normal((32, 64), jnp.float32))


class Block(nn.Module):
    dot: object

    @nn.compact
    def __call__(self, x, _):
        dots = {"qkv_dot_general": self.dot, "out_dot_general": self.dot}
        attention = nn.MultiHeadDotProductAttention(2, **dots)
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.gelu(nn.Dense(64, dot_general=self.dot)(x)), None


class Transformer(nn.Module):
    dot: object = None

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(50, 64)(tokens) + self.param("places", nn.initializers.normal(), (1, 32, 64))
        blocks = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return nn.Dense(50, dot_general=self.dot)(blocks(self.dot, name="blocks")(x, None)[0])


@pytest.fixture(scope="module")
def variables():
    shapes = jax.eval_shape(Transformer().init, jax.random.key(0), TOKENS)
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(normal(e.shape, e.dtype, i, std=0.1) for i, e in enumerate(leaves))


def assert_same_gradients(function, by_hand, params, *args):
    def gradients(function):
        loss = jax.value_and_grad(lambda params: (function(params, *args) ** 2).mean())
        return jax.flatten_util.ravel_pytree(jax.jit(loss)(params))[0]

    assert_close([gradients(function)], [gradients(by_hand)], 1e-6)


def dequantized(params):
    def is_stored(leaf):
        return isinstance(leaf, mx.MXArray)

    return jax.tree.map(
        lambda w: mx.dequantize(w) if is_stored(w) else w, params, is_leaf=is_stored
    )


def test_linen(variables):
    switched = mx.autocast(Transformer().apply)
    assert len(switched.products(variables, TOKENS)) == 6
    assert_same_gradients(switched, Transformer(mx.dot_general).apply, variables, TOKENS)


def test_linen_with_stored_weights(variables):
    stored = mx.quantize_weights(Transformer().apply, variables, TOKENS)
    attention = stored["params"]["blocks"]["MultiHeadDotProductAttention_0"]
    assert (attention["query"]["kernel"].axis, attention["out"]["kernel"].axis) == (-3, -2)
    got = jax.jit(mx.autocast(Transformer().apply))(stored, TOKENS)
    assert_close([got], [jax.jit(Transformer().apply)(dequantized(stored), TOKENS)], 1e-5)


def test_a_causal_model_stays_causal(variables):
    run, other = jax.jit(mx.autocast(Transformer().apply, mx.MXFP4)), TOKENS.copy()
    other[:, 20:] = 0
    first, second = run(variables, TOKENS), run(variables, other)
    np.testing.assert_array_equal(first[:, :20], second[:, :20])
    assert (first[:, 20:] != second[:, 20:]).any()


def test_equinox():
    def by_hand(model, x):
        first, second = model.layers
        hidden = jax.nn.relu(mx.matmul(x, first.weight.T) + first.bias[None])
        return mx.matmul(hidden, second.weight.T) + second.bias[None]

    def apply(model, x):
        return jax.vmap(model)(x)

    model = eqx.nn.MLP(64, 8, 96, 1, key=jax.random.key(0))
    got, expected = (
        eqx.filter_jit(eqx.filter_grad(lambda model, f=f: (f(model, X) ** 2).sum()))(model)
        for f in (mx.autocast(apply), by_hand)
    )
    assert_close(jax.tree.leaves(got), jax.tree.leaves(expected))
    stored = mx.quantize_weights(apply, model, X)
    assert stored.layers[0].weight.axis == -1
    assert_close([eqx.filter_jit(mx.autocast(apply))(stored, X)], [apply(dequantized(stored), X)])


def test_nnx():
    nnx = import_nnx()

    def build(**options):
        rngs = nnx.Rngs(0)
        layers = nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(nnx.Linear(64, 64, rngs=rngs, **options), *layers)

    def loss(model, x):
        return jnp.sin(model(x)).sum()

    # The second step has the statistics and the dropout mask that the first one left.
    models, results = [build(), build(dot_general=mx.dot_general)], []
    for model, function in zip(models, [mx.autocast(loss), loss], strict=True):
        step = nnx.jit(nnx.grad(function))
        gradients = [step(model, X)["layers"][0]["kernel"][...] for _ in range(2)]
        results.append([*gradients, model.layers[1].mean[...]])
    assert_close(*results)
    stored = mx.quantize_weights(loss, models[0], X)
    expected = loss(dequantized(stored), X)
    assert_close([nnx.jit(mx.autocast(loss))(stored, X)], [expected], 1e-4)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_nnx_objects_behave_as_without_autocast():
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.first = self.second = nnx.Dropout(0.5, rngs=rngs)
            self.table, self.layer = nnx.Embed(8, 64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs)
            self.head = self.table.embedding

        def __call__(self, x):
            self.sow(nnx.Intermediate, "masks", jnp.stack([self.first(x), self.second(x)]))
            h = nnx.remat(lambda layer, x: layer(x))(self.layer, x + self.table(jnp.arange(32) % 8))
            return h @ self.head[...].T

    stored, plain = mx.quantize_weights(Model.__call__, Model(), X), Model()
    assert stored.head is stored.table.embedding
    plain.layer.kernel[...] = mx.dequantize(stored.layer.kernel.get_value())
    switched = mx.autocast(Model.__call__, select=lambda _: False)
    for _ in range(2):
        assert_close([switched(stored, X)], [plain(X)])
    assert isinstance(stored.layer.kernel.get_value(), mx.MXArray)
    assert_close(stored.masks.get_value(), plain.masks.get_value())

    def double(layer, x):
        y = layer(x)
        layer.kernel[...] *= 2
        return y

    with pytest.raises(TypeError, match="assigns floats to the MXArray 'kernel/value'"):
        mx.autocast(double)(stored.layer, X)
