"""Splitting, joining and padding axes, for symbolic shapes too."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant._spec.schemes import Blocks, Shape

_T = TypeVar("_T")


def pad_to_multiple(x: Array, multiple: int, axis: int) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, (x.shape[axis] + multiple - 1) // multiple * multiple - x.shape[axis], 0)
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def first(x: Array, count: int, axis: int) -> Array:
    """The first `count` entries along an axis."""
    if x.shape[axis] != count and jax.export.is_symbolic_dim(count):
        return jnp.take(x, jnp.arange(count), axis)  # JAX cannot prove that a slice would fit.
    return lax.slice_in_dim(x, 0, count, axis=axis)


def split(x: Array, axis: int, size: int) -> Array:
    """Makes [..., n * size, ...] into [..., n, size, ...]."""
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def merge(x: Array, axis: int) -> Array:
    """Undoes `split` for a negative axis."""
    axis += x.ndim - 1
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def in_runs(compute: Callable[..., _T], arrays: list[Array], axis: int, size: int) -> _T:
    """Computes on the arrays with `axis` split into runs of `size`, then on what is left over."""
    length = arrays[0].shape[axis]
    if jax.export.is_symbolic_dim(length):  # There is no telling whether something is left over.
        arrays = [pad_to_multiple(array, size, axis) for array in arrays]
        return compute(*(split(array, axis, size) for array in arrays))
    whole = length - length % size
    pieces = [(0, whole, size)] if whole or not length else []
    if whole < length:
        pieces.append((whole, length, length - whole))
    results = [
        compute(*(split(lax.slice_in_dim(a, start, stop, axis=axis), axis, run) for a in arrays))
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
        repeated = merge(jnp.broadcast_to(column, sizes), axis)
        scale = first(repeated, shape[axis], axis)
    return scale
