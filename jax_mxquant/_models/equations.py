"""What the equations of a jaxpr mean for a weight among their operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_mxquant import _compat
from jax_mxquant._spec.products import Axes, Dot, Ragged
from jax_mxquant._spec.schemes import Shape

# For each axis of a result, the axes of the operand that it runs along.
AxisMap: TypeAlias = Sequence[Sequence[int]]

# Each result of these holds the values of the operand in its place.
COPIES = frozenset(
    {
        "convert_element_type",
        "copy",
        "device_put",
        "layout_constraint",
        "mesh_cast",
        "name",
        "optimization_barrier",
        "pvary",
        "reshard",
        "sharding_constraint",
        "stop_gradient",
    }
)
SLICES = frozenset({"slice", "dynamic_slice", "gather", "split", "unstack"})
GATHERS = frozenset({"all_gather", "all_gather_invariant"})  # between devices
RESIZES = SLICES | GATHERS | {"concatenate", "stack", "pad", "tile"}

_PRODUCTS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated", "scaled_dot"})
_OPAQUE = frozenset({"pallas_call", "ffi_call", "pure_callback"})


class Multiplication(NamedTuple):
    """A product that we can do, of the first two operands. Group sizes come last."""

    axes: tuple[Axes, Axes]
    is_ragged: bool = False
    is_ours: bool = False


def multiplication(eqn: JaxprEqn) -> Multiplication | None:
    name, params = eqn.primitive.name, eqn.params
    if name == Dot.name:
        request: Dot = params["request"]
        if any(request.encodings) or request.ragged is Ragged.SUMMED:
            return None
        return Multiplication(request.axes, request.ragged is not None, is_ours=True)
    if name == "dot_general":
        summed, batch = params["dimension_numbers"]
        left, right = map(Axes.of, (len(shape_of(var)) for var in eqn.invars), batch, summed)
        return Multiplication((left, right))
    if name == "ragged_dot_general" and params["group_offset"] is None:
        numbers = params["ragged_dot_dimension_numbers"]
        (left, right), _ = numbers.dot_dimension_numbers
        ranks = [len(shape_of(var)) for var in eqn.invars]
        groups = *numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions
        if ranks == [2, 3, 1] and groups == (0, 0) and tuple(left) == (1,):
            return Multiplication(
                (Axes((), (0,), (1,)), Axes((), (3 - right[0],), (right[0],))), True
            )
    return None


def may_multiply(eqn: JaxprEqn) -> bool:
    """Whether it is, holds or might hide a product that is not ours."""
    inner = (e for jaxpr in _compat.inner_jaxprs(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive.name in _PRODUCTS | _OPAQUE or any(map(may_multiply, inner))


def shape_of(var: Any) -> Shape:
    return getattr(var.aval, "shape", ())


def dtype_of(var: Any) -> Any:
    return var.aval.dtype


def is_row(shape: Shape) -> bool:
    return sum(length != 1 for length in shape) < 2


def describe(eqn: JaxprEqn) -> str:
    return f"{eqn.primitive.name} at {source_info_util.summarize(eqn.source_info)}"


def axis_map(eqn: JaxprEqn) -> AxisMap | None:
    """That of an equation whose results are the first operand's values, rearranged or in part."""
    rule = _AXIS_MAPS.get(eqn.primitive.name)
    return rule and rule(eqn.params, shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]))


def _each(axes: Any) -> AxisMap:
    return [(axis,) for axis in axes]


def _same(params: Any, old: Shape, new: Shape) -> AxisMap:
    return _each(range(len(old)))


def _without(axes: Sequence[int], old: Shape) -> list[int]:
    return [axis for axis in range(len(old)) if axis not in axes]


def _placed(axes: Sequence[int], places: Sequence[int], new: Shape) -> AxisMap:
    return [[a for a, p in zip(axes, places, strict=True) if p == i] for i in range(len(new))]


def _reshape(params: Any, old: Shape, new: Shape) -> AxisMap:
    """Axes run along each other where the ranges of their strides overlap."""
    order = params["dimensions"] or range(len(old))
    old = tuple(old[axis] for axis in order)

    def overlap(axis: int, place: int) -> bool:
        starts = math.prod(old[axis + 1 :]), math.prod(new[place + 1 :])
        return max(starts) < min(starts[0] * old[axis], starts[1] * new[place])

    return [[order[a] for a in range(len(old)) if overlap(a, place)] for place in range(len(new))]


def _gather(params: Any, old: Shape, new: Shape) -> AxisMap:
    numbers = params["dimension_numbers"]
    kept = _without((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims), old)
    return _placed(kept, numbers.offset_dims, new)


def _all_gather(params: Any, old: Shape, new: Shape) -> AxisMap:
    added = () if params["tiled"] else (params["all_gather_dimension"],)
    return _placed(range(len(old)), _without(added, new), new)


_AXIS_MAPS: dict[str, Callable[[Any, Shape, Shape], AxisMap]] = {
    "transpose": lambda params, old, new: _each(params["permutation"]),
    "reshape": _reshape,
    "squeeze": lambda params, old, new: _each(_without(params["dimensions"], old)),
    "broadcast_in_dim": lambda params, old, new: _placed(
        range(len(old)), params["broadcast_dimensions"], new
    ),
    "slice": _same,
    "dynamic_slice": _same,
    "split": _same,
    "unstack": lambda params, old, new: _each(_without([params["axis"]], old)),
    "gather": _gather,
    **dict.fromkeys(GATHERS, _all_gather),
}
