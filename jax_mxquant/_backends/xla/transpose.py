"""Transposes elements."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant import _compat
from jax_mxquant._backends.xla.fusion import WORTH_A_BRANCH, boundary
from jax_mxquant._numerics import axes, packing

_CACHE_LINE = 16  # words


def transposed(x: Array, order: tuple[int, ...]) -> Array:
    """On the CPU, bytes move four at a time. One by one, each may miss the cache."""
    is_large = not jax.export.is_symbolic_dim(x.size) and x.size >= WORTH_A_BRANCH
    if x.dtype.itemsize != 1 or not is_large or order[-1] == x.ndim - 1 or x.shape[order[-1]] % 4:
        return x.transpose(order)

    def in_words(x: Array) -> Array:
        runs = axes.split(x.view(jnp.uint8), order[-1], 4).astype(jnp.uint32)
        parts = (lax.index_in_dim(runs, i, order[-1] + 1, False) << 8 * i for i in range(4))
        words = functools.reduce(operator.or_, parts)
        # Rows that lie a power of two apart would all compete for one place in the cache.
        spare = [(0, 0)] * (x.ndim - 1) + [(0, _CACHE_LINE * (x.shape[-1] % 256 == 0))]
        words = axes.first(_compat.loop_barrier(jnp.pad(words, spare)), x.shape[-1], -1)
        return axes.merge(lax.bitcast_convert_type(words.transpose(order), x.dtype), -1)

    return lax.platform_dependent(x, cpu=in_words, default=lambda x: x.transpose(order))


def transpose_packed(data: Array, columns: int) -> Array:
    """Swaps the last two axes of packed elements, without unpacking them to a byte each."""
    row_pairs = axes.split(axes.pad_to_multiple(data, 2, -2), -2, 2)
    upper, lower = (row_pairs[..., None, :, row, :] for row in range(2))
    shifts = np.array([0, 4], np.uint8).reshape(*[1] * (data.ndim - 2), 2, 1, 1)
    by_parity = packing.pack(upper >> shifts & 15, lower >> shifts & 15)
    *leading, parity, rows, pairs = range(by_parity.ndim)
    swapped = transposed(boundary(by_parity), (*leading, pairs, parity, rows))
    return axes.first(axes.merge(swapped, -2), columns, -2)
