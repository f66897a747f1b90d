"""Under `autocast`, a function on MXArrays gives what it does on the oracle's values."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from jax import lax
from products.reference import assert_close
from support import assert_same_bytes, normal

import jax_mxquant as mx
from models import wrappers
from models.wrappers import equations, primitives

pytestmark = pytest.mark.sampled

X = jnp.asarray(normal((40, 64), jnp.float32, 1))


def stored(shape, format="e2m1", axis=-2, dtype=jnp.float32, seed=0):
    w = normal(shape, dtype, seed, std=0.2)
    return mx.quantize(w, format, axis=axis), jnp.asarray(
        oracle.fake_quantize(w, format, axis=axis)
    )


@pytest.mark.parametrize("name", wrappers.ALL)
def test_a_weight_stays_packed(name):
    format = ["e2m1", "nvfp4", "e4m3fn"][list(wrappers.ALL).index(name) % 3]
    (q, w), function = stored((2, 64, 64), format), partial(wrappers.ALL[name], jnp.matmul)
    assert not {"mx_dequantize", "dot_general"} & set(primitives(mx.autocast(function), q, X))

    def run(function, w):
        if name not in wrappers.DIFFERENTIABLE:
            return [function(w, X)]
        result, pullback = jax.vjp(partial(function, w), X)
        return result, *pullback(result)

    assert_close(jax.jit(partial(run, mx.autocast(function)))(q), run(function, w), 1e-5)


@pytest.mark.parametrize("format", ["e2m1", "nvfp4", "e5m2"])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: table[ids],
        lambda table, ids: table[ids[0, 1]],
        lambda table, ids: jnp.take(table, ids, axis=0),
        lambda table, ids: table.at[ids].get(mode="fill", fill_value=0),
        lambda table, ids: jnp.take(table.T, ids, axis=1),
    ],
)
def test_rows_are_looked_up_in_the_packed_table(format, look_up):
    (q, table), ids = stored((51, 33), format, -1, jnp.bfloat16), jnp.array([[0, 50], [-2, 99]])
    np.testing.assert_array_equal(
        oracle.float64(mx.autocast(look_up)(q, ids)), oracle.float64(look_up(table, ids))
    )
    unpacked = [
        e for e in equations(mx.autocast(look_up), q, ids) if "dequantize" in str(e.primitive)
    ]
    assert [eqn.outvars[0].aval.size <= 4 * 33 for eqn in unpacked] == [True]


@pytest.mark.parametrize(
    "use",
    [
        lambda w: X[:, :20] @ w[3:23],
        lambda w: X[:, :16] @ w.reshape(4, 16, 64)[1],
        lambda w: lax.scan(lambda _, row: (None, X @ row), None, w)[1],
        lambda w: X[:, :32] @ lax.dynamic_slice_in_dim(w, jnp.argmax(X[0, :9]), 32),
    ],
)
def test_a_weight_whose_blocks_are_cut_is_not_quantized_again(use):
    q, w = stored((64, 64), "nvfp4")
    assert_close([mx.autocast(use)(q)], [use(w)])


def test_any_other_use_dequantizes():
    def model(params, x, *, cache):
        assert isinstance(cache, jax.Array)
        return x @ params["w"], jnp.tanh(params["w"]), cache.at[0].set(x[0]), params

    (q, w), (cache, values) = stored((64, 64)), stored((40, 64), "e4m3fn", -1)
    _, *got = mx.autocast(model)({"w": q}, X, cache=cache)
    assert_same_bytes(got, model({"w": w}, X, cache=values)[1:])


def test_an_mxarray_is_a_weight_in_any_argument():
    (q, w), (cache, values) = stored((64, 64)), stored((40, 64), "e4m3fn", -1)
    switched = mx.autocast(lambda _, w, cache: ((X @ w) @ cache.T, cache @ w))
    assert [each.path for each in switched.products({}, q, cache)] == ["args/0", "args/1", "args/0"]
    assert_close(switched({}, q, cache), [(X @ w) @ values.T, values @ w])


@pytest.mark.parametrize("dot", [jnp.matmul, mx.matmul])
def test_a_recipe_quantizes_only_the_input(dot):
    q, w = stored((48, 64), "nvfp4", -1)
    expected = oracle.fake_quantize(np.asarray(X), "e4m3fn", scale_rule="rceil") @ w.T
    switched = mx.autocast(lambda w, x: dot(x, w.T), mx.MXFP8)
    assert_close([jax.jit(switched)(q, X)], [expected])
    assert "mx_dequantize" not in primitives(switched, q, X)


def test_experts():
    def layer(w, x):
        return lax.ragged_dot(x, w.mT, jnp.array([30, 0, 10]))

    q, w = stored((3, 48, 64), axis=-1)
    assert_close([jax.jit(mx.autocast(layer))(q, X)], [layer(w, X)])
    assert "mx_dequantize" not in primitives(mx.autocast(layer), q, X)


@pytest.mark.parametrize("format", ["e2m1", "e4m3fn"])
@pytest.mark.parametrize("loop", [wrappers.scanned, wrappers.while_loop])
def test_a_loop_reads_one_layer_at_a_time(format, loop):
    q = jax.eval_shape(lambda: mx.quantize(jnp.zeros((256, 256, 256)), format, axis=-2))
    program = jax.jit(mx.autocast(partial(loop, jnp.matmul))).lower(q, jnp.ones((2, 256))).compile()
    assert program.memory_analysis().temp_size_in_bytes < q.nbytes / 4


def test_lora_on_a_frozen_base():
    def loss(base, adapters, x, y):
        for w, (a, b) in zip(base, adapters, strict=True):
            x = jnp.tanh((x.astype(w.dtype) @ w).astype(jnp.float32) + x @ a @ b)
        return ((x - y) ** 2).mean()

    def step(loss, base, adapters, state):
        value, gradients = jax.value_and_grad(loss, 1)(base, adapters, x, y)
        with jax.numpy_dtype_promotion("standard"):  # for optax
            updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, value

    base = [normal((1024, 1024), seed=seed, std=1 / 32) for seed in range(6)]
    adapters = [(normal((1024, 4), jnp.float32, std=0.03), jnp.zeros((4, 1024)))] * 6
    x, y = normal((8, 1024), jnp.float32, 3), normal((8, 1024), jnp.float32, 4, std=0.1)
    optimizer, frozen = optax.adam(1e-2), mx.quantize_weights(loss, base, adapters, x, y)
    state = optimizer.init(adapters)
    plain, packed = (
        jax.jit(partial(step, function)).lower(weights, adapters, state).compile()
        for function, weights in [(loss, base), (mx.autocast(loss), frozen)]
    )
    sizes = [each.memory_analysis() for each in (packed, plain)]
    assert np.less(*(size.argument_size_in_bytes + size.temp_size_in_bytes for size in sizes))
    losses = []
    for _ in range(20):
        adapters, state, value = packed(frozen, adapters, state)
        losses.append(value)
    assert losses[-1] < losses[0] / 2


def test_an_assignment_beside_a_stored_weight_leaves_it_stored():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        state: dict

    def apply(layer, x):
        layer.state["calls"] += 1
        return x @ layer.state["w"]

    layer = Layer({"w": (q := stored((64, 64))[0]), "calls": jnp.int32(0)})
    mx.autocast(apply)(layer, X)
    assert (layer.state["w"] is q, layer.state["calls"]) == (True, 1)
