"""`autocast` on float weights gives what the oracle, or the function edited by hand, does."""

import io
from contextlib import redirect_stdout
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from products.reference import MIXED, assert_close, products, reference
from support import normal

import jax_mxquant as mx
from models import wrappers
from models.wrappers import equations, primitives

pytestmark = pytest.mark.sampled

W, X = jnp.asarray(normal((2, 64, 64), jnp.float32, std=0.2)), normal((40, 64), jnp.float32, 1)
X = jnp.asarray(X)


def with_gradients(function, *arguments):
    def run(*arguments):
        result, pullback = jax.vjp(function, *arguments)
        return result, *pullback(jnp.cos(result))

    return jax.jit(run)(*arguments)


@pytest.mark.parametrize(
    ("subscripts", "labels"),
    [
        ("mk,kn->mn", "mk kn mn k"),
        ("nk,mk->mn", "mk nk mn k"),
        ("bmk,bkn->nbm", "bmk bkn nbm k"),
        ("mhd,hdn->mn", "mhd hdn mn hd"),
        ("kbn,bmk->bmn", "bmk kbn bmn k"),
    ],
)
def test_the_weight_has_the_weights_role_on_either_side(subscripts, labels):
    lengths = {"m": 40, "k": 64, "n": 48, "b": 2, "h": 3, "d": 32}
    x, w, g = (
        normal([lengths[c] for c in own], jnp.float32, seed)
        for seed, own in enumerate(labels.split()[:3])
    )

    def layer(w, x):
        return jnp.einsum(subscripts, *((w, x) if "n" in subscripts.split(",")[0] else (x, w)))

    got = products(lambda x, w: mx.autocast(layer, MIXED)(w, x), x, w, g)
    assert_close(got, reference(x, w, g, labels, MIXED))


@pytest.mark.parametrize("name", wrappers.ALL)
def test_a_weight_is_followed(name):
    function = wrappers.ALL[name]
    switched, by_hand = mx.autocast(partial(function, jnp.matmul)), partial(function, mx.matmul)
    assert "dot_general" not in primitives(switched, W, X)
    if name in wrappers.DIFFERENTIABLE:
        assert_close(with_gradients(switched, W, X), with_gradients(by_hand, W, X))
    else:
        assert_close([switched(W, X)], [by_hand(W, X)])


def test_a_cond_under_vmap():
    got = mx.autocast(partial(wrappers.mapped_cond, jnp.matmul))(W, X)
    assert_close([got], [jnp.where(X[:, :1] > 0, mx.matmul(X, W[0]), X)])


def test_experts():
    def layer(dot, w, x):
        return dot(x, w, jnp.array([30, 10]))

    switched = mx.autocast(partial(layer, lax.ragged_dot))
    assert_close(
        with_gradients(switched, W, X), with_gradients(partial(layer, mx.ragged_dot), W, X)
    )


def test_an_input_of_integers():
    counts = np.arange(128, dtype=np.int32).reshape(2, 64) % 5
    with jax.numpy_dtype_promotion("standard"):
        got = mx.autocast(lambda w, x: x @ w)(W[0], counts)
    assert_close([got], [mx.matmul(np.float32(counts), W[0])])


def two_layers(params, x, dot=jnp.matmul):
    return (dot(jnp.tanh(dot(x, params["a"])), params["b"]) ** 2).mean()


PARAMS = {"a": W[0], "b": W[1]}


def test_transformations_on_either_side():
    by_hand, xs = partial(two_layers, dot=mx.matmul), X.reshape(2, 20, 64)
    for transform in (jax.jit, partial(jax.vmap, in_axes=(None, 0))):
        expected = jax.jit(transform(by_hand))(PARAMS, xs)
        assert_close([transform(mx.autocast(two_layers))(PARAMS, xs)], [expected])
        assert_close([mx.autocast(transform(two_layers))(PARAMS, xs)], [expected])
    ensemble = jax.tree.map(lambda w: jnp.stack([w, -w]), PARAMS)
    expected = jax.vmap(by_hand)(ensemble, xs)
    assert_close([mx.autocast(jax.vmap(two_layers))(ensemble, xs)], [expected])


def test_a_gradient_inside_is_switched_where_it_meets_a_weight():
    recipe = mx.Recipe(mx.MXFP8.forward, mx.MXFP8.input_gradient)
    expected = jax.grad(partial(two_layers, dot=partial(mx.matmul, recipe=recipe)))(PARAMS, X)
    for loss in (two_layers, jax.checkpoint(two_layers)):
        got = jax.jit(mx.autocast(jax.grad(loss)))(PARAMS, X)
        assert_close(jax.tree.leaves(got), jax.tree.leaves(expected))


def test_what_is_listed_is_what_is_switched():
    def model(params, x):
        h = params["table"][jnp.arange(40)] + params["bias"]
        h = mx.matmul(h @ params["a"], params["ours"]) @ params["skipped"]
        return (
            (h @ x.T).sum() + (params["a"] @ params["b"]).sum() + params["table"][3] @ params["b"]
        )

    params = dict.fromkeys(["table", "a", "b", "ours", "skipped"], W[0]) | {"bias": X}
    switched = mx.autocast(model, select=lambda path: path != "skipped")
    listed = switched.products(params, X)
    assert [each[:4] for each in listed] == [
        ("a", (64, 64), (40, 64), False),
        ("b", (64, 64), (64,), False),
    ]
    assert "test_autocast.py" in listed[0].where
    names = primitives(switched, params, X)
    assert (names.count("mx_dot"), names.count("dot_general")) == (3, 3)


def test_other_leaves_pass_through_untouched():
    def model(params, x, mask, *, mode):
        assert (params["name"], mode, type(params["gain"])) == ("layer", "train", float)
        return {"y": params["f"](x[mask] @ params["w"]), "mode": mode, "count": 3, "none": None}

    params = {"w": np.asarray(W[0]), "name": "layer", "gain": 0.5, "f": jnp.tanh}
    got = mx.autocast(model)(params, X, np.arange(40) < 7, mode="train")
    assert_close([got.pop("y")], [jnp.tanh(mx.matmul(X[:7], W[0]))])
    assert got == {"mode": "train", "count": 3, "none": None}


def test_options_names_and_effects_are_kept():
    policy = jax.checkpoint_policies.dots_saveable

    @partial(jax.jit, keep_unused=True)
    def block(w, h):
        jax.debug.print("step", ordered=True)
        with jax.named_scope("mlp"):
            return jnp.matmul(h, w, precision="highest")

    def model(w, x):
        step = jax.checkpoint(lambda h, w: (block(w, h), None), policy=policy, prevent_cse=False)
        return lax.scan(step, x, w, reverse=True, unroll=2)[0]

    found = {eqn.primitive.name: eqn for eqn in equations(mx.autocast(model), W, X)[::-1]}
    assert (found["scan"].params["reverse"], found["scan"].params["unroll"]) == (True, 2)
    assert (found["remat2"].params["policy"], found["remat2"].params["prevent_cse"]) == (
        policy,
        False,
    )
    assert (found["jit"].params["name"], found["jit"].params["keep_unused"]) == ("block", True)
    assert found["mx_dot"].params["request"].precision == (lax.Precision.HIGHEST,) * 2
    assert "mlp" in str(found["mx_dot"].source_info.name_stack)
    with redirect_stdout(io.StringIO()) as printed:
        mx.autocast(model)(W, X)
        jax.effects_barrier()
    assert printed.getvalue() == "step\nstep\n"


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_derivative_stays_the_users(kind):
    if kind == "jvp":
        layer = jax.custom_jvp(lambda w, x, n: x @ w)
        layer.defjvp(lambda p, t: (p[1] @ p[0], 5 * t[1] + t[0][:40]))
    else:
        layer = jax.custom_vjp(lambda w, x, n: x @ w)
        layer.defvjp(lambda w, x, n: (x @ w, x), lambda x, g: (2 * x.T @ g, 5 * g, None))
    switched = mx.autocast(lambda w, x: jax.jit(layer)(w, x, 1))
    result, *gradients = products(switched, W[0], X, X)
    assert_close([result, switched(W[0], X)], [mx.matmul(X, W[0])] * 2)
    assert_close(gradients, products(lambda w, x: layer(w, x, 1), W[0], X, X)[1:])
    mapped = (jax.vmap(each, (None, 0)) for each in (switched, lambda w, x: layer(w, x, 1)))
    assert_close(*(products(each, W[0], X[None], X[None])[1:] for each in mapped))


NOISY = mx.Recipe(mx.Product(mx.Quantizer("e2m1", round_mode="stochastic")))


def test_each_product_and_each_step_has_noise_of_its_own():
    layer = jax.jit(jnp.matmul)

    def model(w, x):
        def write(i, results):
            return results.at[i].set(x @ w)

        return jnp.concatenate(
            [
                jnp.stack([x @ w, x @ w, layer(x, w), layer(x, w)]),
                lax.scan(lambda *_: (None, x @ w), None, length=2)[1],
                lax.fori_loop(0, jnp.int32(x[0, 0] < 99) + 1, write, jnp.zeros((2, *x.shape))),
            ]
        )

    run = jax.jit(lambda key: mx.autocast(model, NOISY, key=key)(W[0], X))
    first, again, second = (np.asarray(run(jax.random.key(seed))) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert len({each.tobytes() for each in [*first, *second]}) == 16
    assert np.abs(first - np.asarray(X @ W[0])).max() < 1.5


def solve(w, x):
    return lax.custom_linear_solve(lambda v: v @ w, x, lambda matvec, b: matvec(b))


def noisy_custom(w, x):
    @jax.custom_jvp
    def layer(w, x):
        jax.debug.callback(lambda: None)
        return x @ w

    layer.defjvp(lambda p, t: (layer(*p), t[1]))
    return layer(w, x)


@pytest.mark.parametrize(
    ("where", "function"),
    [
        ("mul", lambda w, x: x @ (w * (x[:1] > 0).astype(w.dtype))),
        ("div", lambda w, x: x @ (w / w[jnp.arange(2)].sum())),
        ("mul", lambda w, x: jax.vmap(lambda row: row @ (w * row[None]))(x)),
        ("dot_general", lambda w, x: x @ (w @ w)),
        ("concatenate", lambda w, x: x @ jnp.concatenate([w, w], 1)),
        ("mul", lambda w, x: lax.scan(lambda c, _: ((c[0] @ c[1], 2 * c[1]), 0), (x, w), length=2)),
        ("custom_linear_solve", solve),
        ("custom_jvp_call", noisy_custom),
        ("conv_general_dilated", lambda w, x: lax.conv(x.T[None], w[..., None], (1,), "SAME")),
    ],
)
def test_the_user_is_told_of_a_weight_that_cannot_be_followed(where, function):
    def model(params, x):
        return x @ params["a"], function(params["b"], x)

    message = rf"'b' cannot be followed into {where} at .*test_autocast\.py"
    with pytest.warns(UserWarning, match=message):
        _, got = mx.autocast(model)(PARAMS, X)
    assert_close(jax.tree.leaves(got), jax.tree.leaves(function(W[1], X)))
    with pytest.raises(ValueError, match=message):
        mx.autocast(model, select=lambda path: path == "b")(PARAMS, X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: mx.autocast(two_layers, select=lambda _: False)(PARAMS, X),
            ValueError,
            "'a', 'b'",
        ),
        (lambda: mx.autocast(lambda p: p["a"].sum())(PARAMS), ValueError, "weights 'a', 'b'"),
        (lambda: mx.autocast(jnp.matmul)(X[0], W[0]), ValueError, "the first argument"),
        (lambda: mx.autocast(mx.autocast(two_layers))(PARAMS, X), ValueError, "already"),
        (lambda: mx.autocast(None), TypeError, "fun must be"),
        (lambda: mx.autocast(two_layers, "mxfp8"), TypeError, "recipe must be"),
        (lambda: mx.autocast(two_layers, select="a"), TypeError, "select must be"),
        (lambda: mx.autocast(two_layers, key=0), ValueError, "key must be"),
        (lambda: mx.autocast(two_layers, backend="tpu"), ValueError, "backend must be"),
        (lambda: jax.grad(mx.autocast(two_layers, mx.MXFP4))(PARAMS, X), ValueError, "needs a key"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
