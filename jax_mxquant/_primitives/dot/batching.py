"""Tokens are one flat axis, whether they come in several axes or from vmap."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from jax_mxquant import _compat
from jax_mxquant._backends import sharding
from jax_mxquant._primitives import rules
from jax_mxquant._primitives.dot import operands, types
from jax_mxquant._spec.products import LHS, PLAIN, RHS, Axes, Dot, replaced


def dot(request: Dot, backend: str | None, *inputs: Any, is_mapped: bool = False) -> Array:
    """Binds the primitive. Blocks along the tokens run along the last of their axes.

    So the tokens are flattened first if that axis is short, and under vmap if it is ragged.
    """
    lhs, rhs, key, sizes = inputs
    if not any(rounding.is_stochastic for rounding in request.roundings):
        key = None
    tokens, run = request.axes[LHS].kept, _token_run(request)
    length = request.shape(LHS, lhs)[tokens[-1]]
    is_short = not jax.export.is_symbolic_dim(length) and length < run
    if (
        len(tokens) == 1
        or request.encodings[LHS]
        or not (is_short or (is_mapped and length % run != 0))
    ):
        return rules.bind(request, backend, lhs, rhs, key, sizes)

    result = types.result_type(request, *jax.tree.map(jax.typeof, (lhs, rhs, key, sizes)))
    start = tokens[-1] + 1 - len(tokens)
    others = [axis for axis in range(lhs.ndim) if axis not in tokens]
    order = [*others[:start], *tokens, *others[start:]]
    lhs = lhs.transpose(order)
    lhs = sharding.reshaped(lhs, sharding.merged(jax.typeof(lhs), start, len(tokens)))
    place = {axis: index + (index >= start) for index, axis in enumerate(others)}
    batch, _, summed = (
        tuple(place.get(axis, start) for axis in part) for part in request.axes[LHS]
    )
    flat = request.replace(axes=(Axes(batch, (start,), summed), request.axes[RHS]))
    if result.sharding.mesh.explicit_axes:
        flat = flat.replace(out_sharding=sharding.merged(result, len(batch), len(tokens)).sharding)
    return sharding.reshaped(rules.bind(flat, backend, lhs, rhs, key, sizes), result)


def _token_run(request: Dot) -> int:
    """The shortest run of tokens that holds whole blocks in each of the three products."""
    across = (step.roundings[LHS] for step in (request.step, request.gradients[LHS]))
    tiles = [rounding.block_size for rounding in across if rounding and rounding.tiles]
    return math.lcm(request.gradients[RHS].granule, *tiles)


def batch(request: Dot, backend: str | None, inputs: Any, axes: Any) -> tuple[Array, int]:
    mapped = [bool(jax.tree.leaves(each)) for each in axes]
    if request.derived and request.step != PLAIN and not request.ragged:
        return jax.vmap(lambda *each: _rounded_first(request, backend, *each), axes)(*inputs), 0
    inputs = [
        _leading(operand, axis) if is_mapped else operand
        for operand, axis, is_mapped in zip(inputs, axes, mapped, strict=True)
    ]
    if request.ragged:
        return _one_by_one(request, backend, inputs, mapped), 0
    key, key_is_mapped = inputs[2], mapped[2]
    keys_show = key_is_mapped and (
        request.derived
        or not len(key)
        or any(rounding and rounding.is_stochastic for rounding in request.step.roundings)
    )
    if mapped[LHS] == mapped[RHS] or keys_show:
        return _as_batch_axis(request, backend, inputs, mapped), 0
    if key_is_mapped:  # One key gives every token of the flat product noise of its own.
        key = sharding.replicated(key)[0]
    return _as_kept_axis(request, backend, mapped.index(True), inputs[:2], key)


def _leading(operand: Any, axes: Any) -> Any:
    """Moves mapped axes to the front, and broadcasts the other leaves."""
    return jax.vmap(lambda each: each, (axes,))(operand)


def _rounded_first(request: Dot, backend: str | None, *inputs: Any) -> Array:
    plain, inputs = operands.quantize_apart(request, backend, "xla", None, *inputs)
    return rules.bind(plain.replace(gradients=(PLAIN, PLAIN)), backend, *inputs)


def _one_by_one(request: Dot, backend: str | None, inputs: Any, mapped: list[bool]) -> Array:
    def one(example: list[Any]) -> Array:
        merged = (e if m else shared for e, shared, m in zip(example, inputs, mapped, strict=True))
        return rules.bind(request, backend, *merged)

    examples = [each if m else None for each, m in zip(inputs, mapped, strict=True)]
    # A loop cannot run along a sharded axis.
    cut = _compat.partitions(jax.typeof(jax.tree.leaves(examples)[0]))[0]
    results = lax.map(
        one, jax.tree.map(lambda leaf: sharding.with_first_axis(leaf, None), examples)
    )
    return sharding.with_first_axis(results, cut)


def _as_batch_axis(request: Dot, backend: str | None, inputs: Any, mapped: list[bool]) -> Array:
    inputs = _leading(inputs, [0 if each else None for each in mapped])
    moved = (axes.after_inserting(0) for axes in request.axes)
    request = request.replace(axes=tuple(axes._replace(batch=(0, *axes.batch)) for axes in moved))
    return dot(_with_result_axis(request, 0, inputs[LHS], 0), backend, *inputs)


def _as_kept_axis(
    request: Dot, backend: str | None, side: int, pair: Any, key: Any
) -> tuple[Array, int]:
    position = 0 if key is None else key.ndim
    operand = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, position), pair[side])
    axes = request.axes[side].after_inserting(position)
    result_axis = request.result_axes[1 + side][0]
    lengths = [request.shape(side, operand)[axis] for axis in axes.kept]
    request = _with_result_axis(request, result_axis, operand, position)
    kept = (position, *axes.kept)
    # Blocks run along the last kept axis. After a mapped vector, that has to be the mapped one.
    swap = lengths == [1] and request.encodings[side] is None
    if swap:
        operand = operand.swapaxes(*kept)
        request = request.replace(out_sharding=_swapped(request.out_sharding, result_axis))
    request = request.replace(axes=replaced(request.axes, side, axes._replace(kept=kept)))
    inputs = *replaced(pair, side, operand), key, None
    return dot(request, backend, *inputs, is_mapped=side == LHS), result_axis + swap


def _with_result_axis(request: Dot, result_axis: int, operand: Any, axis: int) -> Dot:
    """Extends `out_sharding` by a new axis, which is sharded as one of an operand."""
    if request.out_sharding is None:
        return request
    entries = _compat.spec_partitions(request.out_sharding.spec)
    entries.insert(result_axis, _compat.partitions(jax.typeof(jax.tree.leaves(operand)[0]))[axis])
    return request.replace(out_sharding=sharding.with_partitions(request.out_sharding, entries))


def _swapped(placed: NamedSharding | None, axis: int) -> NamedSharding | None:
    if placed is None:
        return None
    entries = _compat.spec_partitions(placed.spec)
    entries[axis : axis + 2] = entries[axis + 1], entries[axis]
    return sharding.with_partitions(placed, entries)
