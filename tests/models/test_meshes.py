from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from jax import P, lax
from products.reference import assert_close
from support import make_mesh, normal

import jax_mxquant as mx
from models.wrappers import primitives

pytestmark = pytest.mark.sampled

SPECS = {"up": P("a", "b"), "down": P("b", "a")}
PARAMS = {
    "up": normal((64, 128), jnp.float32, std=0.1),
    "down": normal((128, 64), jnp.float32, 1, std=0.1),
}
X = normal((64, 64), jnp.float32, 2)


def on_a_mesh(kind, dot, params, x):
    """FSDP over "a", and tensor parallelism over "b"."""
    place = jax.sharding.reshard if kind == "explicit" else lax.with_sharding_constraint
    options = {"out_sharding": P("a")} if kind == "explicit" else {}
    hidden = jnp.tanh(dot(x, place(params["up"], P(None, "b"))))
    return dot(hidden, place(params["down"], P("b")), **options)


def by_shard(kind, dot, params, x):
    @jax.shard_map(in_specs=(SPECS, P("a")), out_specs=P("a"))
    def run(params, x):
        up = lax.all_gather(params["up"], "a", tiled=True)
        down = lax.all_gather(params["down"], "a", axis=1, tiled=True)
        return lax.psum(dot(jnp.tanh(dot(x, up)), down), "b")

    return run(params, x)


def train(model, params, x):
    optimizer = optax.sgd(0.5)

    @jax.jit
    def step(params, x):
        gradients = jax.grad(lambda params: ((model(params, x) - x) ** 2).mean())(params)
        return optax.apply_updates(params, optimizer.update(gradients, optimizer.init(params))[0])

    return step(step(params, x), x)


both = pytest.mark.parametrize("kind", ["auto", "explicit"])
models = pytest.mark.parametrize("model", [on_a_mesh, by_shard])


@both
@models
def test_training(kind, model):
    with jax.set_mesh(make_mesh(kind)):
        params, x = jax.device_put((PARAMS, X), (SPECS, P("a")))
        got = train(mx.autocast(partial(model, kind, jnp.matmul)), params, x)
        expected = train(partial(model, kind, mx.matmul), params, x)
    assert_close(jax.tree.leaves(got), jax.tree.leaves(expected))
    for name, w in got.items():
        assert w.sharding.is_equivalent_to(params[name].sharding, 2)
        assert np.abs(w - PARAMS[name]).max() > 1e-3


@both
@models
def test_stored_weights(kind, model):
    function = partial(model, kind, jnp.matmul)
    with jax.set_mesh(make_mesh(kind)):
        params, x = jax.device_put((PARAMS, X), (SPECS, P("a")))
        stored = mx.quantize_weights(function, params, x)
        got = jax.jit(mx.autocast(function))(stored, x)
        assert "mx_dequantize" not in primitives(mx.autocast(function), stored, x)
        fitted = mx.quantize_weights(function, params, x, method="gptq")
        better = jax.jit(mx.autocast(function))(fitted, x)
    up, down = (oracle.fake_quantize(PARAMS[n], "e2m1", axis=0, scale_rule="even") for n in SPECS)
    assert_close([got], [np.tanh(X @ up) @ down], 1e-5)
    exact = np.tanh(X @ PARAMS["up"]) @ PARAMS["down"]
    assert np.linalg.norm(better - exact) < 0.95 * np.linalg.norm(got - exact)
    for name in SPECS:
        assert fitted[name].sharding.is_equivalent_to(params[name].sharding, 2)


@pytest.mark.parametrize("format", ["e2m1", "nvfp4"])
@pytest.mark.parametrize("rows", [48, 64])
def test_shards_of_a_stored_weight(format, rows):
    @jax.shard_map(mesh=make_mesh("auto"), in_specs=(P("a"), P(None, "a")), out_specs=P())
    def layer(w, x):
        return lax.psum(x @ w, "a")

    w, x = PARAMS["up"][:rows], X[:, :rows]
    got = jax.jit(mx.autocast(layer))(mx.quantize(w, format, axis=0), x)
    assert_close([got], [x @ oracle.fake_quantize(w, format, axis=0)])


def test_the_shardings_of_an_inner_jit_are_kept():
    placed = jax.NamedSharding(make_mesh("auto"), P("b", "a"))
    layer = jax.jit(lambda w, x: x @ w, in_shardings=(placed, None), out_shardings=placed)
    for w in (PARAMS["up"], mx.quantize(PARAMS["up"], "nvfp4", axis=0)):
        assert mx.autocast(layer)(w, X).sharding.is_equivalent_to(placed, 2)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_each_shard_has_noise_of_its_own(check_vma, inside):
    recipe = mx.Recipe(mx.Product(mx.Quantizer("e2m1", round_mode="stochastic")))
    specs = {"in_specs": (P(), P("a")), "out_specs": P("a"), "check_vma": check_vma}
    mapped = partial(jax.shard_map, mesh=make_mesh("auto"), **specs)
    switch = partial(mx.autocast, recipe=recipe, key=jax.random.key(0))
    outer, inner = (mapped, switch) if inside else (switch, mapped)
    got = jax.jit(outer(inner(lambda w, x: x @ w)))(PARAMS["up"], np.concatenate([X, X]))
    assert (got[:64] != got[64:]).any()
