"""All that differs between versions of jax, or is not yet stable there."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.interpreters.xla import apply_primitive


class Target(NamedTuple):
    """What a program is being lowered for."""

    platforms: tuple[str, ...]
    partitioned: bool = False  # whether XLA may still cut the call up over devices
    for_export: bool = False


def target(ctx: mlir.LoweringRuleContext) -> Target:
    operands: Any = ctx.avals_in
    module, mesh = ctx.module_context, max((x.sharding.mesh for x in operands), key=_size)
    # A mesh given to jit(in_shardings=...) shows only in the number of devices.
    devices = getattr(module.axis_context, "num_devices", mesh.size)
    accounted = math.prod(mesh.shape[name] for name in (*mesh.explicit_axes, *mesh.manual_axes))
    platforms = tuple(ctx.platforms or module.platforms)
    return Target(platforms, devices > accounted, module.lowering_parameters.for_export)


def _size(mesh: Any) -> int:
    return mesh.size


def define_eager_call(primitive: Primitive) -> None:
    primitive.def_impl(partial(apply_primitive, primitive))


def define_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    def batch(_: Any, operands: Any, axes: Any, **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def partitions(x: ShapedArray) -> list[Any]:
    """The explicit mesh axes over which each axis of x is cut."""
    spec = x.sharding.spec
    return list(spec.partitions if hasattr(spec, "partitions") else spec)


def varying_axes(x: Any) -> frozenset[str]:
    return x.manual_axis_type.varying if hasattr(x, "manual_axis_type") else x.vma


def reduced_manual_axes(x: Any) -> frozenset[str]:
    reduced = getattr(x, "manual_axis_type", x.sharding.spec).reduced
    return reduced & set(x.sharding.mesh.manual_axes)


def ending_in_a_sum(x: Array) -> Array:
    """x, fit to go into an unreduced result: jax 0.11 labels that with the last reduction."""
    return x[None].sum(0)


def fusion_barrier(x: Array) -> Array:
    """x, across which XLA's CPU backend does not fuse."""
    if jax.__version_info__ >= (0, 11):
        return lax.optimization_barrier(x)
    # Older XLA fuses across a barrier, but not across a loop, even one that never runs.
    never = lax.optimization_barrier(jnp.array(False))
    _, x = lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), (never, x))
    return x


def has_mosaic_gpu() -> bool:
    return jax.__version_info__ >= (0, 11)


def mosaic_store(ref: Any, values: Array) -> None:
    from jax.experimental.pallas import mosaic_gpu

    if hasattr(mosaic_gpu, "store"):  # From jax 0.12, an assignment refuses one-byte stores.
        mosaic_gpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
