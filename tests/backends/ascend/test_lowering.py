"""Lowering for Ascend, which needs neither the handler nor CANN."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support import lowered, normal

import jax_mxquant as mx

CALL = "custom_call @jax_mxquant_aclnn"
TILES, AXIS = mx.dynamic_block_mx_quant, mx.dynamic_mx_quant


@pytest.mark.parametrize("platform", ["ascend", "ASCEND"])
@pytest.mark.parametrize("operator", [TILES, AXIS, partial(AXIS, axis=1)])
def test_one_custom_call(operator, platform):
    function = jax.vmap(jax.vmap(lambda x: operator(x, "e2m1"), 1), 2)
    text = lowered(function, normal((2,) * 7 + (40, 66)), platform=platform)
    assert text.count("custom_call") == text.count(CALL) == 1
    assert "stablehlo.reduce" not in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize(
    ("format", "dtype", "options", "scale_alg"),
    [
        ("e1m2", jnp.float16, {"axis": (-2, -1), "round_mode": "floor"}, 0),
        ("e5m2", jnp.bfloat16, {"axis": 0, "block_size": 1024}, 0),
        ("e4m3fn", jnp.float32, {"scale_rule": "rceil"}, 1),
        ("e2m1", jnp.bfloat16, {"scale_rule": "rceil"}, 2),
    ],
)
def test_quantize_uses_it_where_options_match(format, dtype, options, scale_alg):
    text = lowered(
        lambda x: mx.quantize(x, format, **options), normal((40, 66), dtype), platform="ascend"
    )
    assert text.count(CALL) == 1
    assert f"scale_alg = {scale_alg} :" in text


@pytest.mark.parametrize(
    ("function", "format", "shape", "dtype", "options", "reason"),
    [
        (TILES, "e4m3fn", (64, 64), jnp.float32, {}, "float32 only in blocks of 32"),
        (AXIS, "e4m3fn", (64, 64), jnp.float32, {"block_size": 64}, "float32 only"),
        (AXIS, "e4m3fn", (64, 31), jnp.float32, {}, "float32 only"),
        (AXIS, "e2m1", (64, 64), jnp.float32, {"scale_alg": 2}, "other scales"),
        (AXIS, "e2m1", (31, 64), jnp.bfloat16, {"scale_alg": 2, "axis": 0}, "other scales"),
        (AXIS, "e2m1", (0, 64), jnp.bfloat16, {}, "no empty array"),
        (mx.quantize, "e3m2", (64,), jnp.bfloat16, {}, "no e3m2"),
        (mx.quantize, "mxint8", (64,), jnp.bfloat16, {}, "no mxint8"),
        (mx.quantize, "nvfp4", (64,), jnp.bfloat16, {"block_size": 32}, "no nvfp4"),
        (mx.quantize, "e2m1", (63,), jnp.bfloat16, {}, "even last axis"),
        (mx.quantize, "e2m1", (64,), jnp.bfloat16, {"block_size": 16}, "blocks of 32, 64"),
        (mx.quantize, "e2m1", (2, 2, 2), jnp.bfloat16, {"axis": (0, 1)}, "last two axes"),
        (mx.quantize, "e2m1", (64,), jnp.float16, {"scale_rule": "rceil"}, "no scale_alg"),
        (mx.quantize, "e2m1", (64,), jnp.bfloat16, {"scale_rule": "even"}, "no scale_alg"),
        (mx.quantize, "e5m2", (64,), jnp.bfloat16, {"round_mode": "round"}, "no round_mode"),
    ],
)
def test_what_the_device_does_not_take(function, format, shape, dtype, options, reason):
    x = normal(shape, dtype)
    assert "custom_call" not in lowered(
        lambda x: function(x, format, **options), x, platform="ascend"
    )
    with pytest.raises(ValueError, match=f"backend='ascend' cannot run .*{reason}"):
        lowered(lambda x: function(x, format, backend="ascend", **options), x, platform="ascend")


@pytest.mark.parametrize("platform", ["npu", "cpu"])
def test_other_platforms_get_pure_jax(platform):
    x = normal((64, 64))
    assert "custom_call" not in lowered(lambda x: TILES(x, "e2m1"), x, platform=platform)
    with pytest.raises(ValueError, match=f"lowered for '{platform}'"):
        lowered(lambda x: TILES(x, "e2m1", backend="ascend"), x, platform=platform)


def test_an_exported_program_gets_pure_jax():
    exported = jax.export.export(jax.jit(lambda x: TILES(x, "e2m1")), platforms=["ascend"])
    assert CALL not in exported(normal((64, 64))).mlir_module()
