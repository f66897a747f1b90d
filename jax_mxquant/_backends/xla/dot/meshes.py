"""Products on a mesh. A stored weight is gathered as bytes, or not at all."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jax_mxquant import _compat
from jax_mxquant._backends import sharding
from jax_mxquant._backends.xla.dequantize import values
from jax_mxquant._backends.xla.dot import local
from jax_mxquant._backends.xla.dot.window import Window
from jax_mxquant._compat import Target
from jax_mxquant._numerics.groups import Bounds
from jax_mxquant._spec.products import LHS, RHS, SIDES, Dot, Ragged


def rounds_as_it_reads(request: Dot, target: Target) -> bool:
    """Whether `dot` rounds the rhs by itself, so that only experts with tokens are read."""
    rounding = request.step.roundings[RHS]
    return (
        request.ragged is Ragged.KEPT
        and target.platforms == ("cpu",)
        and request.step.rotation == 1
        and rounding is not None
        and not (rounding.is_stochastic or rounding.format.has_tensor_scale)
    )


def dot(
    request: Dot,
    target: Target,
    unit: Callable[..., Array] | None,
    result: ShapedArray,
    lhs: Any,
    rhs: Any,
    _: None,
    sizes: Any,
) -> Array:
    """Does a product that has nothing left to quantize, but for `rounds_as_it_reads`.

    On each device, a matrix `unit` does it if there is one.
    """
    side, is_explicit = local.stored_side(request, lhs, rhs), result.sharding.mesh.explicit_axes
    if (
        is_explicit
        and not (unit or request.ragged)
        and (side is None or result.sharding.spec.unreduced)
    ):
        lhs, rhs = _values(request, LHS, lhs), _values(request, RHS, rhs)
        with jax.sharding.use_abstract_mesh(result.sharding.mesh):
            return local.dense(request, target, lhs, rhs, result.sharding)
    if is_explicit:
        return _shard_by_shard(request, target, unit, result, lhs, rhs, sizes)
    bounds = None if sizes is None else Bounds.of(sizes, request.shape(LHS, lhs)[0])
    return _on_automatic_axes(request, target, unit, lhs, rhs, bounds)


def _values(request: Dot, side: int, operand: Any) -> Array:
    encoding = request.encodings[side]
    if encoding is None:
        return operand
    type = sharding.values_type(jax.tree.map(jax.typeof, operand), encoding)
    return sharding.automatically(
        lambda each: values(encoding, each, encoding.dtype), type, operand
    )


def _on_automatic_axes(
    request: Dot, target: Target, unit: Any, lhs: Any, rhs: Any, bounds: Any
) -> Array:
    """Nothing here shows how XLA will shard the operands, and it may gather any that it is given.

    So a stored weight is gathered first, as bytes. If it is replicated, that moves nothing.
    """
    if unit:  # It refuses automatic axes.
        return unit(request, target, lhs, rhs)
    pair, side = [lhs, rhs], local.stored_side(request, lhs, rhs)
    if target.partitioned and side is not None:
        pair[side] = sharding.gathered(pair[side], target)
    return local.multiply(request, target, pair[LHS], pair[RHS], bounds)


def _labels(request: Dot, shapes: list[Any]) -> tuple[list[list[Any]], list[Any]]:
    """A label for each axis of the operands and of the result, as in einsum."""
    operands: list[list[Any]] = [["group"] * len(shape) for shape in shapes]
    for side in SIDES:
        for part, name in zip(request.axes[side], ("batch", side, "summed"), strict=True):
            for index, axis in enumerate(part):
                operands[side][axis] = name, index
    groups = ["group"] * (request.ragged is Ragged.SUMMED)
    return operands, [*groups, *request.by_result_axis(*operands)]


def _cuts(request: Dot, result: ShapedArray, pair: tuple[Any, Any]) -> dict[Any, tuple[str, ...]]:
    """The mesh axes over which the work along each label is shared.

    Each mesh axis goes to the first that asks for it. The result's tokens ask first, so that data
    parallelism stays, and then the stored operand, so that it moves only where it has to.
    """
    rounding, mesh = request.step.roundings[RHS], result.sharding.mesh
    schemes = None, rounding and rounding.scheme(request.axes[RHS], 3)
    windows = list(map(Window.over, pair, request.encodings, schemes))
    labels, result_labels = _labels(request, [window.shape for window in windows])
    weight = LHS if local.stored_side(request, *pair) == LHS else RHS
    asked = [
        list(
            zip(
                labels[side],
                _compat.partitions(jax.typeof(jax.tree.leaves(pair[side])[0])),
                strict=True,
            )
        )
        for side in (weight, 1 - weight)
    ]
    for_result = list(zip(result_labels, _compat.partitions(result), strict=True))
    tokens = [each for each in for_result if each[0] not in labels[weight]]

    def holds_whole_granules(label: Any, shards: int) -> bool:
        return all(
            window.shape[axis] % (shards * window.granule(axis)) == 0
            for window, own in zip(windows, labels, strict=True)
            for axis in range(len(own))
            if own[axis] == label
        )

    cuts: dict[Any, tuple[str, ...]] = {}
    for label, entry in (*tokens, *asked[0], *for_result, *asked[1]):
        names = tuple(name for name in sharding.names(entry) if name not in sum(cuts.values(), ()))
        shards = math.prod(mesh.shape[name] for name in names)
        if names and label not in cuts and holds_whole_granules(label, shards):
            cuts[label] = names
    return cuts


def _shard_by_shard(
    request: Dot, target: Target, unit: Any, result: ShapedArray, lhs: Any, rhs: Any, sizes: Any
) -> Array:
    mesh, pair = result.sharding.mesh, (lhs, rhs)
    shapes = [request.shape(side, pair[side]) for side in SIDES]
    (labels, result_labels), cuts = _labels(request, shapes), _cuts(request, result, pair)
    summed = sum((names for label, names in cuts.items() if label not in result_labels), ())
    unreduced = result.sharding.spec.unreduced & set(summed)
    summed = tuple(name for name in summed if name not in unreduced)
    each = request.replace(dtype=np.dtype(jnp.float32)) if summed else request

    def placed(operand: Any, own: list[Any]) -> Any:
        def spec(leaf: Array) -> Any:  # A tensor scale spans its blocked axes.
            return jax.P(
                *(cuts.get(a) if n > 1 else None for a, n in zip(own, leaf.shape, strict=True))
            )

        return jax.sharding.reshard(operand, jax.tree.map(spec, operand))

    def on_one_shard(lhs: Any, rhs: Any, sizes: Any) -> Array:
        bounds = None
        if sizes is not None:
            bounds = Bounds.of(sizes, shapes[LHS][0])
            if names := cuts.get("group"):
                count = len(sizes) // lax.axis_size(names)
                start = lax.axis_index(names) * count
                bounds = Bounds(*(lax.dynamic_slice_in_dim(b, start, count) for b in bounds))
            if names := cuts.get(labels[LHS][0]):
                rows = request.shape(LHS, lhs)[0]
                bounds = bounds.within(lax.axis_index(names) * rows, rows)
        part = _on_automatic_axes(each, target, unit, lhs, rhs, bounds)
        return (lax.psum(part, summed) if summed else part).astype(request.dtype)

    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(
            on_one_shard,
            out_specs=jax.P(*map(cuts.get, result_labels), unreduced=unreduced),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )
        sizes = None if sizes is None else sharding.replicated(sizes)
        return jax.sharding.reshard(
            mapped(placed(lhs, labels[LHS]), placed(rhs, labels[RHS]), sizes), result.sharding
        )
