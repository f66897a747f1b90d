"""Where bytes lie: FP4 two to a byte, and the operators' scales in pairs."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant import fusion
from jax_mxquant.formats import Format
from jax_mxquant.scheme import Blocks, Shape

_T = TypeVar("_T")
_Codes = TypeVar("_Codes", Array, np.ndarray)


def stored_shape(shape: Shape, format: Format) -> Shape:
    return (*shape[:-1], (shape[-1] + 1) // 2) if format.packed else shape


def has_spare_nibble(columns: int, format: Format) -> bool:
    if format.packed and jax.export.is_symbolic_dim(columns % 2):
        raise ValueError(
            f"a symbolic last axis of {format} must be known to be even or odd, as 2*n is; "
            f"got {columns}"
        )
    return format.packed and bool(columns % 2)


def pad_to_multiple(x: Array, multiple: int, axis: int) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, (x.shape[axis] + multiple - 1) // multiple * multiple - x.shape[axis], 0)
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def first(x: Array, count: int, axis: int) -> Array:
    """The first `count` entries along an axis."""
    if x.shape[axis] != count and jax.export.is_symbolic_dim(count):
        return jnp.take(x, jnp.arange(count), axis)  # JAX cannot prove that a slice would fit.
    return lax.slice_in_dim(x, 0, count, axis=axis)


def split_axis(x: Array, axis: int, size: int) -> Array:
    """Makes [..., n * size, ...] into [..., n, size, ...]."""
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def merge_axes(x: Array, axis: int) -> Array:
    """Undoes `split_axis` for a negative axis."""
    axis += x.ndim - 1
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def in_runs(compute: Callable[..., _T], arrays: list[Array], axis: int, size: int) -> _T:
    """Computes on the arrays with `axis` split into runs of `size`, then on what is left over."""
    length = arrays[0].shape[axis]
    if jax.export.is_symbolic_dim(length):  # There is no telling whether something is left over.
        arrays = [pad_to_multiple(array, size, axis) for array in arrays]
        return compute(*(split_axis(array, axis, size) for array in arrays))
    whole = length - length % size
    pieces = [(0, whole, size)] if whole or not length else []
    if whole < length:
        pieces.append((whole, length, length - whole))
    results = [
        compute(
            *(split_axis(lax.slice_in_dim(a, start, stop, axis=axis), axis, run) for a in arrays)
        )
        for start, stop, run in pieces
    ]
    return jax.tree.map(lambda *each: jnp.concatenate(each, axis), *results)


def repeat(scale: Array, blocks: Blocks, shape: Shape) -> Array:
    """Repeats each scale over its block of an array of `shape`."""
    for axis in blocks.axes:
        size = blocks.size if scale.shape[axis] != 1 else shape[axis]
        column = jnp.expand_dims(scale, axis)
        sizes = list(column.shape)
        sizes[axis] = size
        repeated = merge_axes(jnp.broadcast_to(column, sizes), axis)
        scale = first(repeated, shape[axis], axis)
    return scale


def pack(even: _Codes, odd: _Codes) -> _Codes:
    return (even | odd << 4).astype(jnp.uint8)


def unpack(data: _Codes) -> _Codes:
    """One code in each byte."""
    shifts = np.array([0, 4], np.uint8).reshape(*[1] * data.ndim, 2)
    return (data[..., None] >> shifts & 15).reshape(*data.shape[:-1], 2 * data.shape[-1])


def transpose_packed(data: Array, columns: int) -> Array:
    """Swaps the last two axes of packed elements, without unpacking them to a byte each."""
    row_pairs = split_axis(pad_to_multiple(data, 2, -2), -2, 2)
    upper, lower = (row_pairs[..., None, :, row, :] for row in range(2))
    shifts = np.array([0, 4], np.uint8).reshape(*[1] * (data.ndim - 2), 2, 1, 1)
    by_parity = pack(upper >> shifts & 15, lower >> shifts & 15)
    # On its own, the transposition runs in XLA's blocked routine.
    transposed = jnp.moveaxis(fusion.boundary(by_parity), -1, -3)
    return first(merge_axes(transposed, -2), columns, -2)


def paired_shape(shape: Shape, block_size: int, axis: int) -> Shape:
    return (*Blocks((axis,), 2 * block_size).scale_shape(shape), 2)


def to_paired(scale: Array, blocks: Blocks, shape: Shape) -> list[Array]:
    """Scale bytes in the operators' layouts: [mxscale], or for tiles [scale1, scale2]."""
    results = []
    for axis in blocks.axes[::-1]:
        pairs = jnp.moveaxis(split_axis(pad_to_multiple(scale, 2, axis), axis, 2), axis, -1)
        across = Blocks(tuple(other - 1 for other in blocks.axes if other != axis), blocks.size)
        results.append(repeat(pairs, across, (*shape, 2)).view(jnp.float8_e8m0fnu))
    return results


def from_paired(paired: Array, blocks: Blocks, shape: Shape) -> Array:
    """Undoes `to_paired`, given its first result."""
    *across, axis = blocks.axes
    scale = merge_axes(jnp.moveaxis(paired.view(jnp.uint8), -1, axis), axis)
    for other in across:
        scale = lax.slice_in_dim(scale, 0, None, blocks.size, other)
    return first(scale, blocks.count(shape[axis]), axis)
