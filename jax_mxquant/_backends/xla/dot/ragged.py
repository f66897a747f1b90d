"""Ragged products on the CPU, which do only the useful work.

A program's shapes are fixed, so a group's rows are multiplied in tiles of a few fixed heights:
whole tiles of the tallest, and then the lowest one that holds the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._backends.xla.dot import matvec
from jax_mxquant._backends.xla.dot.chunked import ChunkedProduct
from jax_mxquant._backends.xla.dot.window import CHUNK, Window, blank, filled, put
from jax_mxquant._numerics.groups import Bounds
from jax_mxquant._spec.products import Axes, Dot

_HEIGHTS = (8, 32, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_SMALL = 2**16  # For a matrix below this, compiling more heights costs more than they can save.


def _heights(rows: int, matrix_size: int) -> list[int]:
    heights = _HEIGHTS if matrix_size >= _SMALL else _HEIGHTS[2:3]
    return sorted({min(height, rows) for height in heights})


def _tiles(count: Array, heights: list[int]) -> tuple[Array, Array]:
    """How many of the tallest tiles come first, and the index of the last tile's height."""
    whole = jnp.maximum(count - 1, 0) // heights[-1]
    rest = count - whole * heights[-1]
    return whole, (rest > np.int32(heights)).sum(dtype=jnp.int32)


def _repeat(times: Any, step: Callable[[Array, Array], Array], state: Array) -> Array:
    """It also serves for 0 or 1 times, since a loop updates in place where a branch would copy."""
    return lax.fori_loop(np.int32(0), jnp.asarray(times, jnp.int32), step, state)


def _for_groups(chosen: Array, visit: Callable[[Array, Array], Array], state: Array) -> Array:
    """Visits only the chosen groups, in their order."""
    [indices] = jnp.nonzero(chosen, size=len(chosen))
    return _repeat(chosen.sum(), lambda i, state: visit(indices[i].astype(jnp.int32), state), state)


def each_by_its_matrix(request: Dot, x: Array, matrices: Window, bounds: Bounds) -> Array:
    x_axes, axes = request.axes
    [kept], [summed] = axes.kept, axes.summed
    rows, columns, matrix = len(x), matrices.shape[kept], matrices.narrow(0, 0, 1)
    heights, counts = _heights(rows, matrix.size), bounds.ends - bounds.starts
    product = ChunkedProduct(
        x_axes, Axes((), (kept - 1,), (summed - 1,)), request.precision, request.gain
    )
    has_matvec = matvec.takes(matrix, summed - 3)
    # A tile may reach past its group. What it writes there is overwritten later, or masked.
    x = jnp.pad(x.astype(jnp.float32), ((0, heights[-1]), (0, 0)))

    def one_token(index: Array, result: Array) -> Array:
        start, matrix = bounds.starts[index], matrices.narrow(0, index, 1)
        stacked = product._replace(axes=axes._replace(kept=(0, kept)))
        return put(
            result,
            stacked(lax.dynamic_slice_in_dim(x, start, 1), matrix, request.dtype)[0],
            {0: start},
        )

    def tokens(start: Array, count: Array, chunk: Window, column: Any, result: Array) -> Array:
        values, (whole, last) = chunk.values()[0], _tiles(count, heights)

        def tile(height: int, first: Any, index: Array, result: Array) -> Array:
            row = start + (first + index) * heights[-1]
            part = product.multiply(lax.dynamic_slice_in_dim(x, row, height), values)
            return put(result, part.astype(request.dtype), {0: row, 1: column})

        for index, height in reversed(list(enumerate(heights))):
            times = (last == index).astype(jnp.int32)
            first, times = (0, whole + times) if height == heights[-1] else (whole, times)
            result = _repeat(times, partial(tile, height, first), result)
        return result

    def group(index: Array, result: Array) -> Array:
        visit = partial(tokens, bounds.starts[index], counts[index])
        longest = max(columns * CHUNK // matrix.size, 1)
        return matrices.narrow(0, index, 1).in_chunks(kept, longest, visit, result, overlap=True)

    result = blank((len(x), columns), request.dtype, x)
    if rows > has_matvec:
        result = _for_groups(counts > int(has_matvec), group, result)
    if has_matvec:
        result = _for_groups(counts == 1, one_token, result)
    return jnp.where(_is_before(rows, bounds.ends[-1]), filled(result[:rows], request.dtype), 0)


def one_matrix_each(request: Dot, lhs: Array, rhs: Array, bounds: Bounds) -> Array:
    shape = lhs.shape[1], rhs.shape[1]
    heights = _heights(len(lhs), shape[0] * shape[1])
    lhs, rhs = (jnp.pad(each, ((0, heights[-1]), (0, 0))) for each in (lhs, rhs))

    def visit(index: Array, chunk: Window, column: Any, result: Array) -> Array:
        start, end = bounds.starts[index], bounds.ends[index]

        def tile(height: int, row: Array) -> Array:
            # Both are masked, since another group's NaN times 0 would be NaN.
            left, right = (
                jnp.where(_is_before(height, end - row), each.narrow(0, row, height).values(), 0)
                for each in (chunk, Window.over(rhs, None))
            )
            return lax.dot_general(left, right, request.dimension_numbers, request.precision)

        whole, last = _tiles(end - start, heights)
        total = lax.switch(last, [partial(tile, h) for h in heights], start + whole * heights[-1])
        total = _repeat(
            whole, lambda i, sum: sum + tile(heights[-1], start + i * heights[-1]), total
        )
        return put(
            result, (total[None] * request.gain).astype(request.dtype), {0: index, 1: column}
        )

    def group(index: Array, result: Array) -> Array:
        longest, columns = max(CHUNK // shape[1], 1), Window.over(lhs, None)
        return columns.in_chunks(1, longest, partial(visit, index), result, overlap=True)

    result = blank((len(bounds.ends), *shape), request.dtype, lhs)
    return filled(_for_groups(bounds.ends > bounds.starts, group, result), request.dtype)


def _is_before(rows: int, end: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, (rows, 1), 0) < end
