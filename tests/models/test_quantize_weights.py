from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from support import assert_same_bytes, normal

import jax_mxquant as mx
from models import wrappers

pytestmark = pytest.mark.sampled


def correlated(tokens, channels, seed=0, mixing=0):
    """Inputs that mostly lie in a few directions, as a model's do."""
    directions = normal((6, channels), jnp.float32, 100 + mixing)
    noise = normal((tokens, channels), jnp.float32, seed + 50, std=0.2)
    return normal((tokens, 6), jnp.float32, seed) @ directions + noise


def linear(w, x):
    return x @ w


def gain(function, w, calibration, held_out, **options):
    """The error of GPTQ's weights over that of rounding."""
    errors = [
        function(mx.dequantize(mx.quantize_weights(function, w, *calibration, **own)), *held_out)
        - function(w, *held_out)
        for own in (options | {"method": "gptq"}, options)
    ]
    return np.linalg.norm(errors[0]) / np.linalg.norm(errors[1])


@pytest.mark.parametrize("format", oracle.ALL_FORMATS)
def test_rounding_uses_the_best_scale_rule(format):
    w = normal((40, 6))
    rule = {"nvfp4": None, "e4m3fn": "rceil", "e5m2": "rceil", "mxint8": "rceil"}.get(
        format, "even"
    )
    got = mx.quantize_weights(linear, w, normal((1, 40)), format=format)
    assert_same_bytes(got, oracle.quantize(w, format, axis=0, scale_rule=rule))


def test_axes_are_found_by_tracing():
    def model(p, ids, x):
        h = p["tied"][ids] + p["places"]
        h = jnp.einsum("thd,hdo->to", jnp.einsum("ti,ihd->thd", h, p["in"]), p["out"])
        h = lax.scan(lambda h, w: (h @ w.T, None), h @ p["merged"].reshape(64, 64), p["stack"])[0]
        h = lax.ragged_dot(mx.matmul(h, p["ours"]), p["experts"], jnp.array([1, 3]))
        return (h + x * p["bias"][None]) @ p["tied"].T

    shapes = {
        "tied": (50, 64),
        "places": (4, 64),
        "in": (64, 2, 32),
        "out": (2, 32, 64),
        "merged": (2, 32, 64),
        "stack": (3, 64, 64),
        "ours": (64, 64),
        "experts": (2, 64, 64),
        "bias": (64,),
    }
    params = {name: normal(shape) for name, shape in shapes.items()} | {"name": "model"}
    args = jax.ShapeDtypeStruct((4,), jnp.int32), 2.0
    expected = {"in": -3, "out": -2, "merged": -2, "stack": -1, "ours": -2, "experts": -2}
    for select, axes in [
        (None, expected),
        (lambda path: path in "tied in", {"tied": -1, "in": -3}),
    ]:
        got = mx.quantize_weights(model, params, *args, select=select)
        assert {name: q.axis for name, q in got.items() if q is not params[name]} == axes
    again = mx.quantize_weights(model, got, *args, select=lambda path: path == "in")
    assert again["in"] is got["in"]


def textbook_gptq(w, x, format, scale_rule):
    """Algorithm 1 of the paper in float64, with our order, damping and shrinkage."""
    x, count = oracle.float64(x), len(w)
    power = (x**2).sum(0)
    order = sorted(range(count), key=lambda k: (-power[k // 32 * 32 :][:32].max(), -power[k]))
    w, gram, power = oracle.float64(w)[order], x[:, order].T @ x[:, order], power[order]
    correlations = (gram / np.sqrt(np.outer(power, power)))[~np.eye(count, dtype=bool)]
    chance = 1 / len(x) / np.mean(correlations**2)
    gram = (1 - chance) * gram + np.diag(chance * power + 0.1 * power.mean())
    factor, result = np.linalg.cholesky(np.linalg.inv(gram)).T, np.zeros_like(w)
    for k in range(len(w)):
        if k % 32 == 0:
            scale = oracle.scales(w[k : k + 32], format, 0, scale_rule=scale_rule)[0]
        result[k] = oracle.values(oracle.codes(w[k], format, scale), format, scale, np.float64)
        w[k:] -= np.outer(factor[k, k:], (w[k] - result[k]) / factor[k, k])
    return result[np.argsort(order)]


@pytest.mark.parametrize(("format", "rule"), [("e2m1", "even"), ("mxint8", "floor")])
def test_gptq_is_the_papers(format, rule):
    w, x = normal((96, 50), jnp.float32), correlated(300, 96)
    q = mx.quantize_weights(linear, w, x, format=format, scale_rule=rule, method="gptq")
    # A near tie may fall the other way in float32, and then so may the rest of its column.
    assert (mx.dequantize(q) == textbook_gptq(w, x, format, rule)).all(0).mean() > 0.9


@pytest.mark.parametrize("format", ["e4m3fn", "e3m2", "e1m2", "nvfp4"])
def test_gptq_beats_rounding_on_other_inputs(format):
    x, other = (correlated(300, 70, seed).astype(jnp.bfloat16) for seed in (0, 1))

    def layer(w, x):
        return jnp.matmul(x, w.T, preferred_element_type=jnp.float32)

    assert gain(layer, normal((21, 70)), [x], [other], format=format) < 0.5


def test_one_massive_activation_leaves_the_gain():
    x = correlated(300, 64)
    x[0, 3] = 2e4
    assert gain(linear, normal((64, 64), jnp.float32), [x], [correlated(300, 64, 1)]) < 0.6


def by_expert(seed):
    """Each expert's tokens lie in directions of their own."""
    return np.stack([correlated(200, 64, seed, mixing=expert) for expert in range(2)])


EXPERTS = {
    "batched": lambda w, x: x @ w,
    "scanned": lambda w, x: lax.map(lambda pair: pair[1] @ pair[0], (w, x)),
    "ragged": lambda w, x: lax.ragged_dot(x.reshape(400, 64), w, jnp.array([200, 200])),
    "gathered": lambda w, x: jnp.einsum("tk,tkn->tn", x.reshape(400, 64), w[np.arange(400) // 200]),
    "two summed axes": lambda w, x: jnp.einsum("htd,hdn->tn", x, w),
    "merged": lambda w, x: jnp.concatenate(list(x), 1) @ w.reshape(128, 64),
    "in halves": lambda w, x: x[1, :, :32] @ w[1, 32:] + x[0, :, :32] @ w[1, :32],
    **{
        name: lambda w, x, name=name: wrappers.ALL[name](jnp.matmul, w, x[0])
        for name in ("checkpoint", "custom", "chosen", "cast")
    },
}


@pytest.mark.parametrize("name", EXPERTS)
def test_each_matrix_is_fitted_to_its_own_inputs(name):
    held_out = by_expert(1)
    held_out[0, 0, 0] = by_expert(0)[0, 0, 0]  # so that the same branch is chosen
    assert gain(EXPERTS[name], normal((2, 64, 64), jnp.float32), [by_expert(0)], [held_out]) < 0.55


W = normal((64, 64), jnp.float32)


@pytest.mark.parametrize(
    "x",
    [
        normal((1, 64), jnp.float32),
        normal((8, 64), jnp.float32),
        normal((64, 64), jnp.float32),
        normal((500, 64), jnp.float32) * (np.arange(64) % 3 > 0),
        np.where(np.eye(500, 64), np.float32(np.nan), normal((500, 64), jnp.float32)),
    ],
    ids=["one token", "few", "square", "dead channels", "NaN"],
)
def test_poor_calibration_data_does_little_harm(x):
    assert gain(linear, W, [x], [normal((500, 64), jnp.float32, 7)]) < 1.15


@pytest.mark.parametrize("format", ["e2m1", "nvfp4"])
@pytest.mark.parametrize("x", [W[:0], 0 * W, 1e30 * W], ids=["none", "zeros", "overflow"])
def test_without_data_gptq_rounds(x, format):
    got = mx.quantize_weights(linear, W, x, format=format, method="gptq")
    rule = "even" if format == "e2m1" else None
    assert_same_bytes(got, oracle.quantize(W, format, axis=0, scale_rule=rule))


def test_a_nan_weight_spoils_only_its_block():
    w = W.copy()
    w[3, 5] = np.nan
    q = mx.quantize_weights(linear, w, correlated(300, 64), method="gptq")
    assert np.argwhere(np.isnan(mx.dequantize(q))).tolist() == [[row, 5] for row in range(32)]


def test_gptq_shows_progress(capsys):
    mx.quantize_weights(linear, W, W, method="gptq")
    printed = capsys.readouterr()
    assert ("1/1" in printed.err, printed.out) == (True, "")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(mx.quantize_weights, linear, method="awq"), ValueError, "method must be"),
        (partial(mx.quantize_weights, linear, format="int3"), ValueError, "format must be"),
        (partial(mx.quantize_weights, linear, scale_rule="up"), ValueError, "scale_rule must be"),
        (partial(mx.quantize_weights, jnp.add), ValueError, "nothing to quantize"),
        (partial(mx.quantize_weights, lambda w, x: (x + w[:1]) @ w), ValueError, "need select"),
        (jax.jit(partial(mx.quantize_weights, linear, method="gptq")), TypeError, "under jit"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(W, W)
