"""One token times a stored matrix, decoded in the loop that multiplies.

XLA vectorizes no sum of floats along a loop. So the summed axis is cut into pieces, whose terms
are added in straight-line code with lanes along the last axis. Only those partial sums are stored.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from jax_mxquant._backends.xla.dot.window import Window
from jax_mxquant._backends.xla.fusion import boundary
from jax_mxquant._numerics import axes, codec, scales
from jax_mxquant._spec.encodings import Stored

_SMALLEST = 2**15  # elements
_MOST_BYTES = 2**25  # whose partial sums take 17 MB
_STRETCHES = 8
_ROWS = 16


def takes(window: Window, summed: int) -> bool:
    """Whether the window is a matrix of whole blocks, summed over that negative axis."""
    if window.encoding is None or window.size < _SMALLEST or summed < -2:
        return False
    blocks, (*_, rows, columns) = window.encoding.blocks, window.shape
    whole = window.encoding.shape(window.operand.data)
    return (
        rows * columns == window.size
        and blocks.axes[0] >= -2
        and blocks.size in (16, 32)
        and columns % window.granule(-1) == whole[-1] % window.granule(-1) == 0
        and (summed == -1 or rows % _rows_each(window) == whole[-2] % _rows_each(window) == 0)
    )


def largest(window: Window) -> int:
    """The most elements to take at once."""
    assert window.encoding
    format = window.encoding.format
    # Under a tensor scale, each block's factor is stored as well.
    return _MOST_BYTES * (1 + (format.packed and not format.has_tensor_scale))


def matvec(window: Window, summed: int, x: Array) -> Array:
    """The product with a float32 vector. It is right wherever it is finite."""
    assert window.encoding
    sums = _along_rows(window, x) if summed == -1 else _along_columns(window, x)
    return sums / codec.lift(window.encoding.format, window.encoding.dtype)


def _along_rows(window: Window, x: Array) -> Array:
    """The pieces are stretches of the rows. The last may overlap, and then x is 0 there."""
    assert window.encoding
    columns, granule = window.shape[-1], window.granule(-1)
    per_byte = 1 + window.encoding.format.packed
    width = -(-columns // (granule * _STRETCHES)) * granule
    starts = [min(start, columns - width) for start in range(0, columns, width)]
    last = jnp.pad(x[(len(starts) - 1) * width :], (len(starts) * width - columns, 0))
    pieces = jnp.concatenate([x[: (len(starts) - 1) * width], last]).reshape(-1, per_byte)
    # Flat across the boundary, or XLA would keep x's layout and load it with a stride.
    planes = boundary(pieces.T.reshape(-1)).reshape(per_byte, len(starts), -1)
    sums = _sum(
        plane * planes[parity, index].reshape(1, *plane.shape[1:])
        for index, start in enumerate(starts)
        for parity, plane in enumerate(_planes(window.narrow(-1, start, width)))
    )
    return boundary(sums).reshape(len(sums), -1).sum(-1)


def _along_columns(window: Window, x: Array) -> Array:
    """Piece i holds row i of each run of rows, so that the terms of a sum share their scale."""
    count = _rows_each(window)
    runs, tokens = _in_runs_of_rows(window, count), x.reshape(-1, count, 1, 1)
    pieces = [_planes(runs.narrow(-2, row, 1)) for row in range(count)]
    by_parity = [
        boundary(_sum(plane * tokens[:, row] for row, plane in enumerate(planes)))
        for planes in zip(*pieces, strict=True)
    ]
    return jnp.stack([sums.reshape(len(sums), -1).sum(0) for sums in by_parity], -1).reshape(-1)


def _rows_each(window: Window) -> int:
    return max(window.granule(-2), _ROWS)


def _in_runs_of_rows(window: Window, count: int) -> Window:
    """The same window over `[..., runs, count, columns]`."""
    (*leading, rows, columns), (*starts, row, column) = window.shape, window.starts
    runs = window.operand.data.shape[-2] // count

    def split(leaf: Array | None) -> Array | None:
        return None if leaf is None else axes.split(leaf, -2, max(leaf.shape[-2] // runs, 1))

    return dataclasses.replace(
        window,
        operand=Stored(*map(split, window.operand)),
        shape=(*leading, rows // count, count, columns),
        starts=(*starts, row // count, 0, column),
    )


def _planes(window: Window) -> list[Array]:
    """The lifted values of each byte's first element, and of any second: `[rows, runs, lanes]`."""
    assert window.encoding
    format, blocks, dtype, *_ = window.encoding
    data, scale, tensor_scale = window.read()
    rows, per_byte = window.size // window.shape[-1], 1 + format.packed
    factors = scales.of(format).factors(scale, tensor_scale).astype(jnp.int32)
    factors = factors.reshape(-1, factors.shape[-1])
    if len(factors) < rows:
        factors = axes.repeat(factors, blocks._replace(axes=(-2,)), (rows, factors.shape[-1]))
    words = data.view(jnp.uint8).reshape(rows, -1).astype(jnp.uint16)
    if -1 in blocks.axes:
        words = axes.split(words, -1, blocks.size // per_byte)
        each = [factors[..., None]] * per_byte
    else:
        words = words[:, None]
        each = [axes.split(factors, -1, per_byte)[:, None, :, i] for i in range(per_byte)]
    return [
        codec.decode_lifted(format, dtype, words, parity * format.element.bits, factor)
        for parity, factor in enumerate(each)
    ]


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
