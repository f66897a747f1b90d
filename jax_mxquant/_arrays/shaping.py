"""Transposes, reshapes, broadcasts and joins stored values, with their blocks whole."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jax_mxquant._arrays.mapping import Grain, Parts, ShapingError, coarse, remap, settled
from jax_mxquant._backends.xla.transpose import transpose_packed, transposed
from jax_mxquant._spec.schemes import Shape

_with_static_option = partial(jax.jit, static_argnums=1, inline=True)


@_with_static_option
def transpose(q: Parts, order: tuple[int, ...]) -> Parts:
    last = len(order) - 1

    def move_pairs(data: list[Array]) -> Array:
        others = [axis for axis in order[:-1] if axis != last]
        swapped = transpose_packed(data[0].transpose([*others, order[-1], last]), q.shape[-1])
        return jnp.moveaxis(swapped, -2, order.index(last))

    return remap(
        lambda _, leaves: transposed(leaves[0], order),
        [q],
        [order.index(axis) for axis in q.blocked],
        keeps_pairs=order[-1] == last,
        move_pairs=move_pairs,
    )


def reshape(q: Parts, shape: Shape) -> Parts:
    return settled(_reshape(q, shape))


@_with_static_option
def _reshape(q: Parts, shape: Shape) -> Parts:
    if not shape:
        raise ShapingError(f"{q} needs an axis for its blocks; got the shape ()")
    places: dict[int, int] = {}
    for axis in q.blocked:
        places[axis] = _place_after_reshape(q, axis, shape, max(places.values(), default=-1) + 1)

    def move(grain: Grain, leaves: list[Array]) -> Array:
        new: list[int | None] = [1] * len(shape)
        if leaves[0].shape[-1] != q.shape[-1] and len(q.shape) - 1 not in places:
            new[-1] = grain[-1]
        for axis, place in places.items():
            new[place] = grain[axis]
        return leaves[0].reshape(tuple(map(coarse, shape, new)))

    lengths = [(q.shape[axis], shape[place]) for axis, place in places.items()]
    return remap(
        move,
        [q],
        list(places.values()),
        keeps_pairs=q.shape[-1] % 2 == shape[-1] % 2 == 0,
        splits_lines=any(old != new for old, new in lengths),
        joins_lines=any(new != 0 and old % new != 0 for old, new in lengths),
    )


def _place_after_reshape(q: Parts, axis: int, shape: Shape, first: int) -> int:
    """The new axis whose steps through the values are those of a blocked one."""
    length, size = q.shape[axis], q.encoding.blocks.size
    for place in range(first, len(shape)):
        is_whole = shape[place] == length or shape[place] % size == length % size == 0
        if is_whole and math.prod(shape[place + 1 :]) == math.prod(q.shape[axis + 1 :]):
            return place
    raise ShapingError(
        f"a reshape must keep each block whole and along one axis; got shape {shape} for {q}. "
        "Dequantize first."
    )


@_with_static_option
def broadcast_to(q: Parts, shape: Shape) -> Parts:
    ndim = len(q.shape)
    if len(shape) < ndim or any(shape[axis] != q.shape[axis] for axis in q.encoding.blocks.axes):
        raise ShapingError(f"{q} cannot be broadcast to {shape}, since blocks keep their length")

    def move(grain: Grain, leaves: list[Array]) -> Array:
        return jnp.broadcast_to(leaves[0], (*shape[:-ndim], *map(coarse, shape[-ndim:], grain)))

    return remap(move, [q], q.encoding.blocks.axes, keeps_pairs=shape[-1] == q.shape[-1])


def concatenate(arrays: Sequence[Parts], axis: int) -> Parts:
    """`axis` is negative."""
    return settled(_concatenate(arrays, axis))


@_with_static_option
def _concatenate(arrays: Sequence[Parts], axis: int) -> Parts:
    _require_alike(arrays)
    blocks = arrays[0].encoding.blocks
    for q in arrays[:-1]:
        _require_whole_blocks(q, axis)
    return remap(
        lambda _, leaves: jnp.concatenate(leaves, axis),
        arrays,
        blocks.axes,
        keeps_pairs=axis != -1 or not any(q.encoding.spare_nibble for q in arrays[:-1]),
        joins_lines=axis in blocks.axes,
    )


@_with_static_option
def stack(arrays: Sequence[Parts], axis: int) -> Parts:
    """`axis` is negative, and one of the result."""
    _require_alike(arrays)
    blocked = [each - (each < axis + 1) for each in arrays[0].encoding.blocks.axes]
    return remap(lambda _, leaves: jnp.stack(leaves, axis), arrays, blocked, keeps_pairs=axis != -1)


def gathered(q: Parts, axis: int, gather: Callable[[Array], Array]) -> Parts:
    """For a collective that concatenates the shards of a `shard_map` along a negative axis."""
    _require_whole_blocks(q, axis)
    blocks = q.encoding.blocks
    joined = remap(
        lambda _, leaves: gather(leaves[0]),
        [q],
        blocks.axes,
        keeps_pairs=axis != -1 or not q.encoding.spare_nibble,
        joins_lines=axis in blocks.axes,
    )
    return settled(joined)


def _require_alike(arrays: Sequence[Parts]) -> None:
    for q in arrays:
        if q.encoding[:3] != arrays[0].encoding[:3]:
            raise ValueError(
                f"arrays must have one format, dtype and kind of block; got {arrays[0]} of "
                f"{arrays[0].encoding.dtype}, and {q} of {q.encoding.dtype}"
            )


def _require_whole_blocks(q: Parts, axis: int) -> None:
    if q.shape[axis] % q.encoding.blocks.granule(axis) != 0:
        raise ShapingError(
            f"nothing can be joined to the end of axis {axis} of {q}, whose last block is short. "
            "Dequantize first."
        )
