"""All that differs between versions of jax, or is not yet stable there."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import Saveable
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import batching, mlir, partial_eval
from jax.interpreters.xla import apply_primitive


class Target(NamedTuple):
    """What a program is being lowered for."""

    platforms: tuple[str, ...]
    partitioned: bool = False  # whether XLA may still cut the call up over devices
    for_export: bool = False
    devices: int = 1
    capability: float | None = None  # the least of its NVIDIA GPUs, if they are known


def mesh_of(types: Any) -> Any:
    """That of a tree of types, of which some may not be on it."""
    return max((type.sharding.mesh for type in jax.tree.leaves(types)), key=lambda mesh: mesh.size)


def target(ctx: mlir.LoweringRuleContext) -> Target:
    module, mesh = ctx.module_context, mesh_of(ctx.avals_in)
    # A mesh given to jit(in_shardings=...) shows only in the number of devices.
    devices = getattr(module.axis_context, "num_devices", mesh.size)
    accounted = math.prod(mesh.shape[name] for name in (*mesh.explicit_axes, *mesh.manual_axes))
    platforms = tuple(ctx.platforms or module.platforms)
    for_export = module.lowering_parameters.for_export
    # The client may be one that only compiles, or for another platform than the program.
    gpus = module.backend.devices() if platforms == ("cuda",) and module.backend else []
    known = [float(each.compute_capability) for each in gpus if hasattr(each, "compute_capability")]
    return Target(platforms, devices > accounted, for_export, devices, min(known, default=None))


def define_eager_call(primitive: Primitive) -> None:
    primitive.def_impl(partial(apply_primitive, primitive))


def expand_if_unreduced(primitive: Primitive, types: Callable[..., Any], expand: Any) -> None:
    """From jax 0.12, only JAX's own primitives can be lowered with an unreduced result."""

    def is_unreduced(*operands: Any, **params: Any) -> bool:
        return any(result.sharding.spec.unreduced for result in types(*operands, **params))

    if jax.__version_info__ >= (0, 12):
        primitive.is_high, primitive.to_lojax = is_unreduced, expand  # type: ignore[method-assign]


def define_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    def batch(_: Any, operands: Any, axes: Any, **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def let_policies_see_a_dot(primitive: Primitive, describe: Callable[..., Any]) -> None:
    """Has `jax.checkpoint` keep a result wherever its policy would keep a `dot_general`'s.

    `describe` gets the primitive's parameters, and gives its dimension numbers and dtype.
    """

    def split(policy: Any, unknown: Any, available: Any, equation: Any) -> Any:
        """Returns the equation for each pass; whether its result is unknown, and is at hand in the
        backward pass; and the operands that must be kept."""
        pairs = zip(equation.invars, available, strict=True)
        needed = [var for var, at_hand in pairs if not at_hand and not isinstance(var, Literal)]
        if any(unknown):
            return None, equation, [True], [True], needed
        dimension_numbers, dtype = describe(**equation.params)
        verdict = policy(
            lax.dot_general_p,
            *(var.aval for var in equation.invars[:2]),
            dimension_numbers=dimension_numbers,
            precision=None,
            preferred_element_type=dtype,
            out_sharding=None,
        )
        if verdict is True or verdict is Saveable:
            return equation, None, [False], [False], []
        return equation, equation, [False], [True], needed

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = split


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. From jax 0.11 they are one object."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def inner_jaxprs(params: dict[str, Any]) -> list[Any]:
    # Some lie in tuples that are no pytrees.
    values = (each for v in params.values() for each in (v if isinstance(v, tuple) else [v]))
    return [opened(each)[0] for each in values if hasattr(opened(each)[0], "eqns")]


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ([], params)
    results = eqn.primitive.bind(*functions, *operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def has_effects(eqn: JaxprEqn) -> bool:
    """A collective has an effect only for bookkeeping."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def scan_operands(eqn: JaxprEqn, operands: Sequence[Any]) -> list[list[Any]]:
    """Its constants, its first state, and what it scans."""
    if "ft_in" in eqn.params:
        fixed, carried, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        fixed, carried = eqn.params["num_consts"], eqn.params["num_carry"]
    return _in_three(operands, fixed, carried)


def while_operands(eqn: JaxprEqn, operands: Sequence[Any]) -> list[list[Any]]:
    """The constants of its test, those of its body, and its first state."""
    return _in_three(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def _in_three(items: Sequence[Any], first: int, second: int) -> list[list[Any]]:
    return [list(items[:first]), list(items[first : first + second]), list(items[first + second :])]


def mapped_axes(eqn: JaxprEqn) -> frozenset[str]:
    """The mesh axes that a `shard_map` makes manual."""
    return eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]


def partitions(x: ShapedArray) -> list[Any]:
    """The explicit mesh axes over which each axis of x is cut."""
    return spec_partitions(x.sharding.spec)


def spec_partitions(spec: Any) -> list[Any]:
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
    return loop_barrier(x)  # Older XLA fuses across a barrier.


def loop_barrier(x: Array) -> Array:
    """XLA neither fuses across a loop, even one that never runs, nor changes the layout."""
    never = lax.optimization_barrier(jnp.array(False))
    _, x = lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), (never, x))
    return x


@cache
def cpu_multiplies_bfloat16(is_simple: bool) -> bool:
    """Whether that works here, and is faster than in float32.

    Before jax 0.12 it works only for a simple product: two matrices, on one device.
    """
    description = Path("/proc/cpuinfo")
    works = (is_simple or jax.__version_info__ >= (0, 12)) and description.exists()
    return works and "avx512_bf16" in description.read_text()


def apart_from_later_transposes(product: Array) -> Array:
    """Before jax 0.12, a bfloat16 product on the CPU fails once XLA folds one into it."""
    if jax.__version_info__ >= (0, 12):
        return product
    return lax.platform_dependent(product, cpu=lax.optimization_barrier, default=lambda x: x)


def has_mosaic_gpu() -> bool:
    return jax.__version_info__ >= (0, 11)


def has_scaled_dot_on_gpu() -> bool:
    """Older XLA dequantizes the operands in memory."""
    return jax.__version_info__ >= (0, 12)


def mosaic_store(ref: Any, values: Array) -> None:
    from jax.experimental.pallas import mosaic_gpu

    if hasattr(mosaic_gpu, "store"):  # From jax 0.12, an assignment refuses one-byte stores.
        mosaic_gpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
