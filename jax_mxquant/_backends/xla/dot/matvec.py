"""One token times a stored matrix, decoded in the loop that multiplies.

XLA vectorizes no sum of floats along a loop. So the summed axis is cut into pieces, whose terms
are added in straight-line code with lanes along the last axis. Only those partial sums are stored.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_mxquant._backends.xla.dot.window import Window
from jax_mxquant._backends.xla.fusion import boundary
from jax_mxquant._numerics import axes, codec, scales
from jax_mxquant._spec.encodings import Stored

_SMALLEST = 2**15  # elements
_MOST_BYTES = 2**25  # whose partial sums take 17 MB
_STRETCHES, _WIDTH = 8, 32  # the least for a run along a row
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
        and columns == whole[-1]
        and columns % window.granule(-1) == 0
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
    """Piece i holds stretch i of each run along the rows. The last may overlap, with x 0 there.

    Runs are as short as the rows allow, so that memory is read nearly in order.
    """
    assert window.encoding
    *_, rows, columns = window.shape
    shortest, per_byte = _STRETCHES * _WIDTH, 1 + window.encoding.format.packed
    run = next((n for n in range(shortest, columns, _WIDTH) if columns % n == 0), columns)
    width = min(max(run // shortest, 1) * _WIDTH, run)
    starts = [min(start, run - width) for start in range(0, run, width)]
    runs, x, apart = _in_runs(window, -1, run), x.reshape(-1, run), (len(starts) - 1) * width
    last = jnp.pad(x[:, apart:], [(0, 0), (apart - starts[-1], 0)])
    pieces = jnp.concatenate([x[:, :apart], last], 1).reshape(-1, per_byte)
    # Flat across the boundary, or XLA would keep x's layout and load it with a stride.
    planes = boundary(pieces.T.reshape(-1)).reshape(per_byte, len(x), len(starts), -1)
    sums = _sum(
        plane * planes[parity, :, index].reshape(1, *plane.shape[1:])
        for index, start in enumerate(starts)
        for parity, plane in enumerate(_planes(runs.narrow(-1, start, width), rows, len(x)))
    )
    return boundary(sums).reshape(rows, -1).sum(-1)


def _along_columns(window: Window, x: Array) -> Array:
    """Piece i holds row i of each run of rows, so that the terms of a sum share their scale."""
    count = _rows_each(window)
    runs, tokens = _in_runs(window, -2, count), x.reshape(-1, count, 1, 1)
    pieces = [_planes(runs.narrow(-2, row, 1), len(tokens)) for row in range(count)]
    by_parity = [
        boundary(_sum(plane * tokens[:, row] for row, plane in enumerate(planes)))
        for planes in zip(*pieces, strict=True)
    ]
    return jnp.stack([sums.reshape(len(sums), -1).sum(0) for sums in by_parity], -1).reshape(-1)


def _rows_each(window: Window) -> int:
    return max(window.granule(-2), _ROWS)


def _in_runs(window: Window, axis: int, length: int) -> Window:
    """The same window, with a negative axis split into runs of that length."""
    assert window.encoding
    encoding, blocks = window.encoding, window.encoding.blocks
    runs = encoding.shape(window.operand.data)[axis] // length

    def split(leaf: Array | None) -> Array | None:
        return None if leaf is None else axes.split(leaf, axis, max(leaf.shape[axis] // runs, 1))

    def in_two(numbers: tuple[Any, ...], inner: int) -> tuple[Any, ...]:
        return *numbers[:axis], numbers[axis] // length, inner, *numbers[axis:][1:]

    blocked = tuple(each - (each < axis) for each in blocks.axes)
    return Window(
        Stored(*map(split, window.operand)),
        encoding._replace(blocks=blocks._replace(axes=blocked)),
        in_two(window.shape, length),
        in_two(window.starts, 0),
    )


def _planes(window: Window, *rows: int) -> list[Array]:
    """The lifted values of each byte's first element, and any second: `[*rows, blocks, lanes]`."""
    assert window.encoding
    format, blocks, dtype, *_ = window.encoding
    data, scale, tensor_scale = window.read()
    words, per_byte = data.view(jnp.uint8).reshape(*rows, -1).astype(jnp.uint16), 1 + format.packed
    factors = scales.of(format).factors(scale, tensor_scale).astype(jnp.int32)
    down = blocks._replace(axes=tuple(axis for axis in blocks.axes if axis != -1))
    factors = axes.repeat(factors, down, window.shape).reshape(*rows, -1)
    if -1 in blocks.axes:
        words = axes.split(words, -1, blocks.size // per_byte)
        each = [factors[..., None]] * per_byte
    else:
        words = words[..., None, :]
        each = [axes.split(factors, -1, per_byte)[..., None, :, i] for i in range(per_byte)]
    return [
        codec.decode_lifted(format, dtype, words, parity * format.element.bits, factor)
        for parity, factor in enumerate(each)
    ]


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
