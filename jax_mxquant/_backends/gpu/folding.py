"""Brings each call to the matrix that the Mosaic GPU kernel walks, and back."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jax_mxquant._backends.gpu.geometry import BLOCK, RUN, WIDEST, Tile
from jax_mxquant._numerics import axes, floats, noise, packing
from jax_mxquant._spec.encodings import Stored, packed_shape
from jax_mxquant._spec.requests import Quantize, RoundTrip
from jax_mxquant._spec.schemes import Scheme, Shape

_SMALL = 2**22  # elements, up to which any padding is affordable
_LONGEST_SPAN = 2**31 * RUN  # Mosaic counts runs in an int32.


def refusal(request: Quantize | RoundTrip, x: ShapedArray) -> str | None:
    format, blocks = request.schemes[0].format, request.schemes[0].blocks
    if blocks.size != BLOCK:
        return f"it takes block_size {BLOCK} only"
    if blocks.are_tiles and blocks.axes != (-2, -1):
        return "it takes tiles over the last two axes only"
    first = _first_axis(request.schemes)
    if first < -2 and format.packed and x.shape[-1] % 2:
        return "it takes FP4 with an odd last axis only in blocks over the last two axes"
    matrices, rows, columns = _stack_shape(first, x.shape, mapped=0)
    tile = Tile.within(rows, blocks.count(columns), has_columns=first < -1)
    padded = matrices * (max(rows, tile.rows) if first < -1 else rows) * _whole(columns)
    if padded > max(4 * x.size, _SMALL):
        return "its blocks are so short that they would be mostly padding"
    if first < -1 and tile.rows * columns > _LONGEST_SPAN:
        return "its offsets within a tile would overflow on rows this long"
    return None


def run(request: Quantize | RoundTrip, x: Array, seeds: Array | None, **options: Any) -> Any:
    """`options` are those of `tiles.quantize`."""
    first = _first_axis(request.schemes)
    stack = _stack_shape(first, x.shape, mapped=0 if seeds is None else seeds.ndim - 1)
    counters = () if seeds is None else noise.counters(seeds, x.shape)
    row_counters = [_fold(each, first, stack)[..., 0, 0, 0] for each in counters]
    # Numbers travel as bits, since XLA may flush subnormals when it pads or updates floats.
    bits = _fold(x.view(floats.unsigned(x.dtype)), first, stack)
    outputs = _cover(request, x.dtype, bits, row_counters, options)

    def unfold(output: Array, within: Shape, shape: Shape) -> Array:
        return lax.slice(output.reshape(*within[:2], -1), (0, 0, 0), within).reshape(shape)

    def unfold_stored(scheme: Scheme, output: Stored) -> Stored:
        format, folded = scheme.format, scheme.folded().blocks
        data = lax.bitcast_convert_type(output.data, format.element.storage)
        return Stored(
            unfold(data, packed_shape(stack, format), packed_shape(x.shape, format)),
            unfold(output.scale, folded.scale_shape(stack), scheme.blocks.scale_shape(x.shape)),
        )

    if isinstance(request, RoundTrip):
        return unfold(outputs[0].data, stack, x.shape).view(x.dtype)
    return packing.arrange(request, list(map(unfold_stored, request.schemes, outputs)), x.shape)


def _cover(
    request: Quantize | RoundTrip, dtype: np.dtype, x: Array, counters: list[Array], options: Any
) -> list[Stored]:
    """`tiles.quantize` for any number of rows, given the bits of `dtype` numbers."""
    from jax_mxquant._backends.gpu import tiles  # Pallas is slow to import.

    rows, has_columns = x.shape[1], _first_axis(request.schemes) < -1
    tile = Tile.within(rows, x.shape[2], has_columns)
    x, *counters = (axes.pad_to_multiple(each, max(rows, tile.rows), 1) for each in (x, *counters))
    outputs = tiles.quantize(
        x.view(dtype),
        counters,
        tile,
        [scheme.folded() for scheme in request.schemes],
        fake=isinstance(request, RoundTrip),
        **options,
    )
    if rows < tile.rows:
        return jax.tree.map(lambda output: output[:, :rows], outputs)
    if has_columns and (left := rows % tile.rows):
        # A short last block gets a launch of its own, and XLA writes its results in place.
        x, *counters = (each[:, -left:] for each in (x, *counters))
        ends = _cover(request, dtype, x, counters, options)
        return jax.tree.map(_end_with, outputs, ends)
    return outputs


def _first_axis(schemes: tuple[Scheme, ...]) -> int:
    """The first along which any blocks run."""
    return min(scheme.blocks.axes[0] for scheme in schemes)


def _stack_shape(axis: int, shape: Shape, mapped: int) -> tuple[int, int, int]:
    """x as a stack of matrices, with blocks along their rows, their columns or both."""
    if axis < -1:
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    # Rows of whole blocks are joined, as long as no joined row spans two keys.
    columns = shape[-1] if shape[-1] % BLOCK else math.prod(shape[mapped:])
    return 1, math.prod(shape) // columns, columns


def _fold(x: Array, axis: int, stack: Shape) -> Array:
    """x as the kernel takes it. Blocks along rows are independent, so rows are cut to fit tiles."""
    columns = _whole(stack[2])
    blocks = columns // BLOCK if axis < -1 else math.gcd(columns // BLOCK, WIDEST)
    padded = axes.pad_to_multiple(x.reshape(stack), BLOCK, -1)
    return padded.reshape(stack[0], -1, blocks, BLOCK // RUN, RUN)


def _whole(columns: int) -> int:
    return columns + -columns % BLOCK


def _end_with(output: Array, end: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(output, end, output.shape[1] - end.shape[1], 1)
