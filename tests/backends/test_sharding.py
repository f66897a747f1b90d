"""On four CPU devices: the bytes are the unsharded ones, and whole blocks need no collective."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from products.reference import assert_close
from support import COLLECTIVES, assert_same_bytes, lowered, needs_mosaic, normal

import jax_mxquant as mx

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), MESHES[kind], devices=jax.devices("cpu"))


def everything(x, **backend):
    y, scale1, scale2 = tiles = mx.dynamic_block_mx_quant(x, "e2m1", **backend)
    q = mx.quantize(x, "e2m1", **backend)
    return [
        tiles,
        mx.dynamic_mx_quant(x, "e4m3fn", axis=-2, **backend),
        mx.quantize_dual(x, "e5m2", **backend),
        mx.fake_quantize(x, "e2m1", axis=(-2, -1), **backend),
        mx.MXArray.from_ascend(y, scale1, "e2m1"),
        mx.MXArray.from_ascend(y, scale2, "e2m1", axis=-2),
        mx.dequantize(q),
        q,
    ]


def with_more(x):
    noisy = mx.quantize(x, "e2m1", round_mode="stochastic", key=jax.random.key(0))
    return everything(x), noisy, noisy.mT, mx.quantize(x, "e4m3fn").mT


@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize(
    ("shape", "spec", "whole"),
    [
        ((128, 256), P("a", "b"), True),
        ((2, 256, 70), P(None, ("a", "b")), True),
        ((4, 40, 128), P("b", None, "a"), True),
        ((40, 66), P("a", "b"), False),
        ((64, 64), P("a", "b"), None),
    ],
)
def test_same_bytes(kind, shape, spec, whole):
    x = normal(shape)
    sharded = jax.device_put(x, NamedSharding(make_mesh(kind), spec))
    compiled = jax.jit(with_more).lower(sharded).compile()
    assert_same_bytes(compiled(sharded), jax.jit(with_more)(x))
    if whole is None:  # whole blocks but not whole pairs, where either outcome is right
        return
    assert bool(COLLECTIVES.search(compiled.as_text())) != whole


def test_eagerly_and_under_vmap_results_stay_sharded():
    x = normal((4, 128, 64))
    with jax.set_mesh(make_mesh("explicit")):
        sharded = jax.device_put(x, P("a", "b"))
        results = everything(sharded)
        mapped = jax.vmap(everything)(sharded)
        gradient = jax.grad(lambda x: mx.fake_quantize(x, "e2m1").sum())(sharded)
    for result in jax.tree.leaves([results, mapped, gradient]):
        assert result.sharding.spec[:2] == ("a", "b")
    assert_same_bytes([results, mapped], [jax.jit(everything)(x)] * 2)


@pytest.mark.parametrize("name", ["xla", "double"])
def test_inside_shard_map(name, request):
    if name == "double":
        request.getfixturevalue("cann")
    x, spec = normal((128, 256)), P("a", "b")
    function = partial(everything, backend=name)
    mapped = jax.shard_map(function, mesh=make_mesh("auto"), in_specs=spec, out_specs=spec)
    compiled = jax.jit(mapped).lower(x).compile()
    assert_same_bytes(compiled(x), jax.jit(everything)(x))
    assert not COLLECTIVES.search(compiled.as_text())


def test_shard_map_knows_that_results_vary():
    def noisy(x, key):
        key = jax.random.fold_in(key, jax.lax.axis_index("a"))
        return mx.fake_quantize(x, "e2m1", round_mode="stochastic", key=key)

    x, key = normal((2, 32)), jax.random.key(0)
    mapped = partial(jax.shard_map, noisy, mesh=make_mesh("auto"), in_specs=P())
    with pytest.raises(ValueError, match="out_specs"):
        mapped(out_specs=P())(x, key)
    expected = mx.fake_quantize(x, "e2m1", round_mode="stochastic", key=jax.random.fold_in(key, 1))
    assert_same_bytes(np.asarray(mapped(out_specs=P("a"))(x, key))[2:], expected)


@pytest.mark.parametrize(("shape", "whole"), [((128, 256), True), ((40, 68), False)])
def test_a_kernel_runs_on_each_shard(shape, whole, cann):
    x = normal(shape)
    sharded = jax.device_put(x, NamedSharding(make_mesh("explicit"), P("a", "b")))
    compiled = jax.jit(partial(everything, backend="double")).lower(sharded).compile()
    assert_same_bytes(compiled(sharded), jax.jit(everything)(x))
    assert bool(COLLECTIVES.search(compiled.as_text())) != whole


@pytest.mark.parametrize(
    ("name", "platform"), [("ascend", "ascend"), pytest.param("gpu", "cuda", marks=needs_mosaic)]
)
def test_kernels_lower_on_shards(name, platform):
    def function(x):
        return mx.dynamic_block_mx_quant(x, "e4m3fn", backend=name)

    spec = P("a", "b")
    x = jax.device_put(normal((128, 512)), NamedSharding(make_mesh("explicit"), spec))
    for each in function, jax.shard_map(function, mesh=x.sharding.mesh, out_specs=spec):
        text = lowered(each, x, platform=platform)
        assert "sdy.manual_computation" in text
        assert "tensor<64x256xbf16>" in text
        assert not COLLECTIVES.search(text)


@pytest.mark.parametrize("kind", ["auto", "mixed"])
def test_automatic_axes_get_pure_jax_and_no_gather(kind):
    x = jax.device_put(normal((128, 256)), NamedSharding(make_mesh(kind), P("a", "b")))
    assert "aclnn" not in lowered(everything, x, platform="ascend")
    with pytest.raises(ValueError, match="use explicit axes or shard_map"):
        lowered(partial(everything, backend="ascend"), x, platform="ascend")


def test_in_shardings_count_as_automatic_axes():
    jitted = jax.jit(everything, in_shardings=NamedSharding(make_mesh("auto"), P("a")))
    assert (
        "aclnn"
        not in jitted.trace(normal((128, 64))).lower(lowering_platforms=("ascend",)).as_text()
    )


@pytest.mark.parametrize("kind", MESHES)
def test_error_report(kind):
    x = normal((64, 80))
    sharded = jax.device_put(x, NamedSharding(make_mesh(kind), P("a", "b")))
    np.testing.assert_allclose(mx.error_report(sharded, "e2m1"), mx.error_report(x, "e2m1"), 1e-5)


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


@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize(
    ("format", "shape", "spec", "collectives"),
    [
        ("mxint8", (64, 128), P("a", "b"), 0),
        ("nvfp4", (64, 128), P(("a", "b")), 1),
        ("nvfp4", (64, 128), P(None, "b"), 1),
        ("nvfp4", (4, 32, 64), P(("a", "b")), 0),
    ],
)
def test_a_tensor_scale_is_the_only_collective(kind, format, shape, spec, collectives):
    def there_and_back(x):
        q = mx.quantize(x, format)
        return q, mx.dequantize(q), mx.dequantize(q.mT).mT

    x = normal(shape)
    sharded = jax.device_put(x, NamedSharding(make_mesh(kind), spec))
    compiled = jax.jit(there_and_back).lower(sharded).compile()
    restored = oracle.fake_quantize(x, format)
    assert_same_bytes(compiled(sharded), [oracle.quantize(x, format), restored, restored])
    found = re.findall(rf" ({COLLECTIVES.pattern})\(", compiled.as_text())
    assert [each[0] for each in found] == ["all-reduce"] * collectives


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
