"""Products on four CPU devices: their results, and what moves between the devices."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import NamedSharding, P
from support import COLLECTIVES, MESHES, make_mesh, normal

import jax_mxquant as mx
from products.reference import assert_close

pytestmark = pytest.mark.sampled


def loss(x, w, recipe, **options):
    dimensions = ((1,), (0,)), ((), ())
    out = mx.dot_general(x, w, dimensions, recipe=recipe, key=jax.random.key(0), **options)
    return (out * jnp.arange(out.shape[1], dtype=out.dtype)[None]).sum()


@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize(
    ("rows", "x_spec", "w_spec"),
    [(64, P("a"), P(None, "b")), (10, P("a"), P()), (64, P(None, "a"), P("a"))],
)
def test_training_products(kind, rows, x_spec, w_spec):
    x, w, mesh = normal((rows, 64), jnp.float32), normal((64, 128), jnp.float32, 1), make_mesh(kind)
    step = jax.value_and_grad(partial(loss, recipe=mx.MXFP4), (0, 1))
    expected = jax.jit(step)(x, w)
    options = {"out_sharding": P()} if kind != "auto" and w_spec == P("a") else {}
    with jax.set_mesh(mesh):
        got = jax.jit(partial(step, **options))(*jax.device_put((x, w), (x_spec, w_spec)))
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5 * np.abs(other).max())


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_data_parallel_training_only_sums_gradients(kind):
    with jax.set_mesh(make_mesh(kind)):
        x, w = jax.device_put((normal((128, 64)), normal((64, 32))), (P(("a", "b")), P()))
        step = jax.jit(jax.grad(partial(loss, recipe=mx.MXFP4), (0, 1)))
        text = step.lower(x, w).compile().as_text()
    assert {match[0].replace("_", "-") for match in COLLECTIVES.finditer(text)} == {"all-reduce"}


def test_training_inside_shard_map():
    x, w = normal((64, 64), jnp.float32), normal((64, 32), jnp.float32, 1)
    gradients = jax.grad(partial(loss, recipe=mx.MXFP8), (0, 1))
    specs = P("a"), P()
    mapped = jax.shard_map(gradients, mesh=make_mesh("auto"), in_specs=specs, out_specs=specs)
    for got, expected in zip(jax.jit(mapped)(x, w), gradients(x, w), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


def test_batched_matmul_on_an_explicit_mesh():
    x, w = normal((2, 1, 8, 32), jnp.float32), normal((3, 32, 8), jnp.float32)
    with jax.set_mesh(make_mesh("explicit")):
        got = mx.matmul(jax.device_put(x, P("a")), w)
    np.testing.assert_allclose(got, mx.matmul(x, w), atol=1e-5)


@pytest.mark.parametrize("recipe", [mx.MXFP8, mx.MXFP4], ids=["mxfp8", "mxfp4"])
@pytest.mark.parametrize("manual", [False, True])
def test_a_gradient_can_stay_unreduced(recipe, manual):
    x, w = normal((128, 64), jnp.float32), normal((64, 64), jnp.float32, 1)
    unreduced = P(unreduced={"a"})

    def gradient(x, w):
        if manual:
            w = jax.lax.pcast(w, "a", to="reduced")
        else:
            w = jax.sharding.reshard(w, P(reduced={"a"}))
        return jax.grad(
            lambda w: loss(x, w, recipe) + 0 * loss(x, mx.fake_quantize(w, 40), recipe)
        )(w)

    with jax.set_mesh(make_mesh("explicit")):
        step = jax.shard_map(gradient, out_specs=unreduced) if manual else gradient
        operands = jax.device_put((x, w), (P("a"), P()))
        assert jax.eval_shape(step, *operands).sharding.spec.unreduced == {"a"}
        got = jax.jit(lambda *both: jax.sharding.reshard(step(*both), P()))(*operands)
    pieces = np.split(x, 2) if manual else [x]
    expected = sum(jax.grad(loss, 1)(piece, w, recipe) for piece in pieces)
    np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


def gathered_dtypes(text, least):
    """Those of the arrays of `least` elements or more that move between devices."""
    moves = r"(\w+)\[([\d,]+)\][^=]* (?:all-gather|all-to-all|collective-permute)\("
    found = re.findall(moves, text)
    return {dtype for dtype, shape in found if np.prod(np.int64(shape.split(","))) >= least}


@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize(
    ("tokens", "x_spec", "w_spec", "format"),
    [
        (1, P(), P("a", "b"), "e2m1"),
        (4, P("a"), P("a"), "nvfp4"),
        (4, P(("a", "b")), P(None, ("a", "b")), "e2m1"),
        (32, P("a"), P("b", "a"), "e2m1"),
        (32, P(), P("a"), "mxint8"),
    ],
)
def test_a_stored_weight_moves_as_bytes_or_not_at_all(kind, tokens, x_spec, w_spec, format):
    x, w = normal((tokens, 1024), jnp.float32), normal((512, 1024), jnp.float32, 1)
    g, dense = normal((tokens, 512), jnp.float32, 2), oracle.fake_quantize(w, format)

    def step(x, q):
        placed = P(*(name if kind == "explicit" else None for name in x_spec))
        options = {} if kind == "auto" else {"out_sharding": placed}
        out, pullback = jax.vjp(lambda x: mx.matmul(x, q.mT, **options), x)
        return out, *pullback(out * 0 + g)

    with jax.set_mesh(make_mesh(kind)):
        operands = jax.device_put(x, x_spec), mx.quantize(jax.device_put(w, w_spec), format)
        compiled = jax.jit(step).lower(*operands).compile()
        assert_close(compiled(*operands), [x @ dense.T, g @ dense])
    assert gathered_dtypes(compiled.as_text(), least=w.size // 8) <= {"u8", "s8"}


def test_a_weight_in_tensor_parallel_stays_where_it_is():
    x, w = normal((256, 1024), jnp.float32), normal((512, 1024), jnp.float32, 1)
    with jax.set_mesh(make_mesh("explicit")):
        operands = jax.device_put(x, P("a")), mx.quantize(jax.device_put(w, P("b")), "mxfp4")
        compiled = jax.jit(lambda x, q: x @ q.mT).lower(*operands).compile()
        assert compiled(*operands).sharding.spec == P("a", "b")
    assert not COLLECTIVES.search(compiled.as_text())


@pytest.mark.parametrize("tokens", [4, 64])
def test_a_stored_weight_under_in_shardings(tokens):
    x, w = normal((tokens, 1024), jnp.float32), normal((1024, 1024), jnp.float32, 1)
    rows, q = NamedSharding(make_mesh("auto"), P(("a", "b"))), mx.quantize(w, "mxfp4")
    jitted = jax.jit(lambda x, q: x @ q.mT, in_shardings=rows, out_shardings=rows)
    assert_close([jitted(x, q)], [x @ oracle.fake_quantize(w, "e2m1").T])
    assert gathered_dtypes(jitted.lower(x, q).compile().as_text(), w.size // 8) <= {"u8"}


def test_a_stored_weight_inside_shard_map():
    x, w = normal((2, 512), jnp.float32), normal((256, 512), jnp.float32, 1)
    specs = {"in_specs": (P("a"), P("b")), "out_specs": P("a", "b")}
    mapped = jax.shard_map(lambda x, q: x @ q.mT, mesh=make_mesh("auto"), **specs)
    got = jax.jit(mapped)(x, mx.quantize(w, "mxfp4"))
    assert_close([got], [x @ oracle.fake_quantize(w, "e2m1").T])


@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize(
    ("x_spec", "w_spec"), [(P(), P("a")), (P("a"), P(("a", "b"))), (P("b"), P(None, "a", "b"))]
)
@pytest.mark.exhaustive
def test_experts(kind, x_spec, w_spec):
    x, w = normal((24, 128), jnp.float32), normal((4, 128, 256), jnp.float32, 1)
    g, sizes = normal((24, 256), jnp.float32, 2), np.int32([9, 0, 1, 11])

    def stored(x, q):
        return mx.ragged_dot(x, q, sizes)

    def trained(x, w):
        out, pullback = jax.vjp(
            lambda x, w: mx.ragged_dot(x, w, sizes, recipe=mx.MXFP4, key=key), x, w
        )
        return out, *pullback(out * 0 + g)

    key, quantize = jax.random.key(0), partial(mx.quantize, format="mxfp4", axis=1)
    expected = [stored(x, quantize(w)), *jax.jit(trained)(x, w)]
    with jax.set_mesh(make_mesh(kind)):
        x, w = jax.device_put((x, w), (x_spec, w_spec))
        compiled = jax.jit(stored).lower(x, quantize(w)).compile()
        assert_close([compiled(x, quantize(w)), *jax.jit(trained)(x, w)], expected)
    assert gathered_dtypes(compiled.as_text(), least=w.size // 16) <= {"u8"}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("depth", [1, 2])
def test_vmap_over_sharded_tokens_only_sums_gradients(kind, depth):
    x, w = normal((16, 8, 64), jnp.float32), normal((64, 32), jnp.float32, 1)

    def gradient(x, w, depth=depth):
        def layer(x, w):
            return mx.matmul(x, w, recipe=mx.MXFP4, key=jax.random.key(0))

        for _ in range(depth):
            layer = jax.vmap(layer, (0, None))
        return jax.grad(lambda w: jnp.square(layer(x, w)).sum())(w)

    with jax.set_mesh(make_mesh(kind)):
        operands = jax.device_put((x, w), (P(("a", "b")), P()))
        compiled = jax.jit(gradient).lower(*operands).compile()
        got = compiled(*operands)
    assert_close([got], [gradient(x.reshape(-1, 64), w, depth=0)])
    found = {match[0].replace("_", "-") for match in COLLECTIVES.finditer(compiled.as_text())}
    assert found == {"all-reduce"}


def test_a_result_can_stay_unreduced():
    x, w = normal((32, 128), jnp.float32), normal((128, 32), jnp.float32, 1)

    def total(x, w):
        partial_sums = mx.matmul(x, w, out_sharding=P(unreduced={"a"}))
        return jnp.square(jax.sharding.reshard(partial_sums, P())).sum()

    with jax.set_mesh(make_mesh("explicit")):
        operands = jax.device_put((x, w), (P(None, "a"), P("a")))
        got = jax.jit(jax.value_and_grad(total, (0, 1)))(*operands)
    expected = jax.value_and_grad(lambda x, w: jnp.square(mx.matmul(x, w)).sum(), (0, 1))(x, w)
    assert_close(jax.tree.leaves(got), jax.tree.leaves(expected))


@pytest.mark.parametrize("is_ragged", [False, True])
def test_vmap_over_a_sharded_axis_with_one_key(is_ragged):
    x, w = normal((4, 32, 64), jnp.float32), normal((4, 64, 32), jnp.float32, 1)

    def total(x, w):
        options = {"recipe": mx.MXFP4, "key": jax.random.key(0)}
        if is_ragged:
            out = jax.vmap(lambda x: mx.ragged_dot(x, w, [3, 0, 20, 5], **options))(x)
        else:
            out = jax.vmap(partial(mx.matmul, **options))(x, w)
        return jnp.square(out).sum()

    gradients = jax.jit(jax.grad(total, (0, 1)))
    with jax.set_mesh(make_mesh("explicit")):
        got = gradients(*jax.device_put((x, w), P("a")))
    assert_close(got, gradients(x, w))
