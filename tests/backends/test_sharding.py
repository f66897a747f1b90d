"""On four CPU devices: the bytes are the unsharded ones, and whole blocks need no collective."""

import re
from functools import partial

import jax
import numpy as np
import oracle
import pytest
from jax import NamedSharding, P
from support import COLLECTIVES, MESHES, assert_same_bytes, lowered, make_mesh, needs_mosaic, normal

import jax_mxquant as mx

pytestmark = pytest.mark.sampled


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
