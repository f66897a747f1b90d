"""Products through the handler, on the double's own matmul."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import P
from products.reference import KEY, assert_close, products, reference
from support import lowered, make_mesh, normal

import jax_mxquant as mx

_Q = mx.Quantizer
_FP4, _TILES = _Q("e2m1", scale_rule="floor"), _Q("e2m1", scale_rule="floor", tiles=True)
TILED = mx.Recipe(mx.Product(_FP4, _TILES), mx.Product(_FP4, _TILES), mx.Product(_FP4, _FP4))
_E4, _E5 = _Q("e4m3fn"), _Q("e5m2")
HYBRID = mx.Recipe(mx.Product(_E4, _E4), mx.Product(_E5, _E4), mx.Product(_E4, _E5))
OPERATORS = "tiles", "axis", "dual", "matmul"


def launches(device):
    return {name: device[name] for name in OPERATORS if device[name]}


def step(labels, lengths, dtype, recipe, backend):
    """Checks a layer's three products against the oracle."""
    left, right, out, _ = labels.split()
    x, w, g = (normal([lengths[c] for c in own], dtype, len(own)) for own in (left, right, out))
    layer = partial(mx.einsum, f"{left},{right}->{out}", recipe=recipe, key=KEY, backend=backend)
    tolerance = 2e-6 if dtype == jnp.float32 else float(jnp.finfo(dtype).eps)
    got = jax.jit(partial(products, layer))(x, w, g)
    assert_close(got, reference(x, w, g, labels, recipe), tolerance)


@pytest.mark.parametrize(
    ("labels", "lengths", "dtype", "recipe", "expected"),
    [
        ("mk kn mn k", (70, 99, 33), jnp.bfloat16, mx.MXFP8, {"dual": 3}),
        ("mk nk mn k", (64, 96, 40), jnp.float16, HYBRID, {"dual": 3}),
        ("km kn mn k", (40, 64, 32), jnp.float32, mx.MXFP8, {"axis": 6}),
        ("bmk kn bmn k", (64, 32, 8), jnp.bfloat16, mx.MXFP8, {"dual": 3}),
        ("bmk kn bmn k", (40, 32, 8), jnp.bfloat16, mx.MXFP8, {"dual": 3}),
        ("mbk bkn mn bk", (32, 40, 8), jnp.bfloat16, mx.MXFP8, {"axis": 2, "dual": 2}),
        ("mk kn mn k", (70, 98, 34), jnp.bfloat16, TILED, {"tiles": 1, "dual": 2}),
        ("bmk nk bmn k", (40, 66, 34), jnp.bfloat16, TILED, {"tiles": 1, "dual": 2}),
    ],
)
def test_a_step_is_native(labels, lengths, dtype, recipe, expected, device):
    step(labels, dict(zip("mknb", (*lengths, 3), strict=True)), dtype, recipe, "double")
    assert launches(device) == expected | {"matmul": 3}


def test_mxfp4_leaves_only_its_noise_to_pure_jax(as_ascend):
    step("mk kn mn k", {"m": 70, "k": 64, "n": 34}, jnp.bfloat16, mx.MXFP4, None)
    assert launches(as_ascend) == {"tiles": 1, "axis": 2, "matmul": 3}


@pytest.mark.parametrize("recipe", [mx.MXFP8, TILED])
def test_nothing_runs_between_the_operators(recipe):
    layer = partial(mx.matmul, recipe=recipe, backend="ascend")
    x, w, g = normal((4, 64, 96)), normal((96, 40)), normal((4, 64, 40))
    text = lowered(partial(products, layer), x, w, g, platform="ascend")
    assert text.count("aclnnQuantMatmulV5") == 3
    for operation in ("dot_general", "transpose", "broadcast", "slice", "pad", "convert "):
        assert f"stablehlo.{operation}" not in text


def test_a_stored_fp4_weight_with_an_fp8_input(device):
    x, w = normal((5, 72)), normal((33, 72), seed=1)
    w[7, 40] = np.nan
    got = mx.einsum("mk,nk->mn", x, mx.quantize(w, "e2m1"), recipe=mx.MXFP8, backend="double")
    rounded = oracle.fake_quantize(x, "e4m3fn", scale_rule="rceil"), oracle.fake_quantize(w, "e2m1")
    assert_close([got], [np.inner(*map(oracle.float64, rounded))], 2**-8)
    assert launches(device) == {"axis": 1, "matmul": 1}


def test_a_model_trains(as_ascend):
    def loss(params, x):
        h = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, params["layers"])[0]
        return (((h @ params["head"]) - x[..., :8]) ** 2).mean()

    def train(backend):
        params = {
            "layers": normal((2, 64, 64), jnp.float32, std=0.1),
            "head": normal((64, 8), jnp.float32, std=0.1),
        }
        function, history = jax.jit(jax.value_and_grad(mx.autocast(loss, backend=backend))), []
        is_native = "dot_general" not in function.lower(params, x).as_text()
        for _ in range(5):
            history.append(function(params, x))
            params = jax.tree.map(lambda w, g: w - g, params, history[-1][1])
        return history, is_native

    x = normal((2, 32, 64), jnp.float32, 1)
    (got, is_native), (expected, _) = train(None), train("xla")
    assert (is_native, as_ascend["matmul"]) == (True, 5 * 9)
    assert_close(jax.tree.leaves(got[0]), jax.tree.leaves(expected[0]), 1e-5)
    np.testing.assert_allclose(got[-1][0], expected[-1][0], rtol=0.01)
    assert got[-1][0] < 0.7 * got[0][0]


def test_what_was_kept_in_pairs_also_serves_pure_jax(as_ascend):
    step("bmk bkn bmn k", {"b": 2, "m": 40, "k": 64, "n": 34}, jnp.bfloat16, TILED, None)
    assert as_ascend["matmul"] == 0


@pytest.mark.parametrize("by_shard", [False, True])
def test_on_a_mesh(by_shard, device):
    x, w, g = (normal(shape, seed=shape[0]) for shape in [(64, 96), (96, 64), (64, 64)])
    layer, specs = partial(mx.matmul, backend="double"), (P("a"), P(None, "b"), P("a", "b"))
    with jax.set_mesh(make_mesh("explicit")):
        layer = jax.shard_map(layer, out_specs=specs[2]) if by_shard else layer
        got = jax.jit(partial(products, layer))(*jax.device_put((x, w, g), specs))
        assert_close(got, reference(x, w, g, "mk kn mn k", mx.MXFP8), 2**-7)
    assert device["matmul"] == 4 * 3


def forward(left, right):
    return {"recipe": mx.Recipe(mx.Product(left, right))}


@pytest.mark.parametrize(
    ("subscripts", "options", "reason"),
    [
        ("bmk,bkn->bmn", {}, "no batch axis"),
        ("mkb,kn->mbn", {}, "fold into a matrix"),
        ("mk,kn->mn", forward(None, _E4), "both in MX"),
        ("mk,kn->mn", forward(_Q("e1m2"), _Q("e1m2")), "no e1m2 with e1m2"),
        ("mk,nk->mn", forward(_FP4, _E4), "no e2m1 with e4m3fn"),
        ("mk,kn->mn", forward(_E4, _FP4), r"only as \[M, K\] and \[N, K\]"),
        ("mk,nk->mn", forward(_E4, _FP4) | {"preferred_element_type": "float32"}, "16-bit"),
        ("mk,nk->mn", {"recipe": mx.Recipe(mx.Product(_E4, _FP4, hadamard=True))}, "final"),
        ("mk,ko->mo", forward(_FP4, _FP4), "even last axis"),
        ("mk,kn->mn", {"recipe": mx.NVFP4}, "blocks of 32"),
    ],
)
def test_what_the_device_does_not_take(subscripts, options, reason):
    shapes = ([7 if c == "o" else 32 for c in own] for own in subscripts.split("->")[0].split(","))
    layer, operands = partial(mx.einsum, subscripts, **options), list(map(normal, shapes))
    assert "Matmul" not in lowered(layer, *operands, platform="ascend")
    with pytest.raises(ValueError, match=f"backend='ascend' cannot run mx_dot .*{reason}"):
        lowered(partial(layer, backend="ascend"), *operands, platform="ascend")
