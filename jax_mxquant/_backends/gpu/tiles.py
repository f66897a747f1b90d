"""The Mosaic GPU kernel. It reads a tile into registers once, and writes all that is asked for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_mxquant import _compat
from jax_mxquant._backends.gpu import registers
from jax_mxquant._backends.gpu.geometry import BLOCK, Tile
from jax_mxquant._numerics import codec, floats, scales
from jax_mxquant._spec.encodings import Stored
from jax_mxquant._spec.schemes import Scheme

# For each block shape, the axes of a tile that its scales keep.
_SCALE_AXES: dict[tuple[int, ...], registers.Axes] = {
    (-1,): (0, 1),
    (-2,): (1, 2, 3),
    (-2, -1): (1,),
}


def quantize(
    x: Array,
    row_counters: Sequence[Array],
    tile: Tile,
    schemes: Sequence[Scheme],
    *,
    fake: bool,
    native: bool,
    interpret: Any,
) -> list[Stored]:
    """Codes and scale bytes for each scheme, or with `fake` only the dequantized values' bits.

    Where blocks run down the matrices, the rows after the last whole tile are left unwritten.

    Args:
      x: `[matrices, rows, blocks, 4, 8]`, at least one tile in size.
      row_counters: for stochastic rounding, `noise.counters` at the start of each row.
    """
    matrices, rows, blocks = x.shape[:3]
    tiles_down = rows // tile.rows if tile.has_columns else pl.cdiv(rows, tile.rows)
    tiles_across = pl.cdiv(blocks, tile.blocks)
    types, tree = jax.tree.flatten([_output_types(x, scheme, fake) for scheme in schemes])
    # Strips spare registers: see `_in_turn`. They would only slow the interpreter down.
    strip = tile._replace(rows=tile.step) if native else tile

    def kernel(x_ref: Any, *refs: Any) -> None:
        counter_refs = refs[: len(row_counters)]
        outputs = jax.tree.unflatten(tree, refs[len(row_counters) :])
        index = lax.axis_index("tile")
        band, tile_column = lax.div(index, tiles_across), lax.rem(index, tiles_across)
        matrix, tile_row = lax.div(band, tiles_down), lax.rem(band, tiles_down)
        # The last tile overlaps its neighbour, and both write the same bytes there.
        first_row = jnp.minimum(tile_row * tile.rows, rows - tile.rows)
        first_block = jnp.minimum(tile_column * tile.blocks, blocks - tile.blocks)
        down, across = pl.ds(first_row, tile.rows), pl.ds(first_block, tile.blocks)
        values = registers.load(tile, x_ref.at[matrix, down, across])
        counters = [registers.load(tile, ref.at[matrix, down]) for ref in counter_refs]

        def store(ref: Any, down: Any, values: Array) -> None:
            _compat.mosaic_store(ref.at[matrix, down, across], values.astype(ref.dtype))

        def choose_scales(scheme: Scheme, output: Stored, values: Array, down: Any) -> Array:
            kept = _SCALE_AXES[scheme.blocks.axes]
            largest = registers.largest(values, kept)
            scale, _ = scales.of(scheme.format).choose(largest, scheme, x.dtype)
            if not fake:
                store(output.scale, down, scale)
            return registers.spread(strip, scale, kept)

        shared_by_strips = {
            scheme: choose_scales(scheme, output, values, tile_row)
            for scheme, output in zip(schemes, outputs, strict=True)
            if -2 in scheme.blocks.axes
        }

        def write_strip(top: int) -> None:
            part, *starts = (each[top : top + strip.rows] for each in (values, *counters))
            down = pl.ds(first_row + top, strip.rows)
            bits = registers.widen(part)
            draws = registers.draws(strip, first_block, *starts) if starts else None
            for scheme, output in zip(schemes, outputs, strict=True):
                if (scale := shared_by_strips.get(scheme)) is None:
                    scale = choose_scales(scheme, output, part, down)
                if fake:
                    data = codec.round_trip(scheme, x.dtype, bits, scale, draws, native=native)
                    data = lax.bitcast_convert_type(data, output.data.dtype)
                else:
                    data = codec.encode(scheme, bits, scale, draws, native=native)
                    data = registers.pack(strip, data) if scheme.format.packed else data
                store(output.data, down, data)

        _in_turn(write_strip, range(0, tile.rows, strip.rows), index)

    with jax.enable_x64(False):  # Mosaic's indices are int32.
        results = plgpu.kernel(
            kernel,
            out_type=types,
            # One axis, since CUDA limits the others to 65535.
            grid=(matrices * tiles_down * tiles_across,),
            grid_names=("tile",),
            # No memory is both read and written.
            compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
            interpret=interpret,
        )(x, *row_counters)
    return jax.tree.unflatten(tree, results)


def _in_turn(write: Callable[[int], None], tops: range, index: Array) -> None:
    """Puts each call but the first under a test that always holds, as `index` is not negative.

    Given one long run of code, the assembler works on all strips at once, in three times the
    registers. It moves nothing across a branch. What the strips share is done in the first.
    """
    write(tops[0])
    unknown = lax.optimization_barrier(index)
    for top in tops[1:]:
        pl.when(unknown != -top)(partial(write, top))


def _output_types(x: Array, scheme: Scheme, fake: bool) -> Stored:
    if fake:
        return Stored(jax.ShapeDtypeStruct(x.shape, floats.unsigned(x.dtype)), None)
    matrices, rows = x.shape[:2]
    kept = _SCALE_AXES[scheme.blocks.axes]
    across = [x.shape[1 + axis] for axis in kept if axis]
    scale_shape = (matrices, rows if 0 in kept else pl.cdiv(rows, BLOCK), *across)
    data = (x.shape[:-1], jnp.int32) if scheme.format.packed else (x.shape, jnp.uint8)
    return Stored(jax.ShapeDtypeStruct(*data), jax.ShapeDtypeStruct(scale_shape, jnp.uint8))
