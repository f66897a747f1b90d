"""The Mosaic GPU kernel. It reads a tile into registers once, and writes all that is asked for."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_mxquant import _compat
from jax_mxquant._backends.gpu.geometry import BLOCK, TILE_BLOCKS
from jax_mxquant._numerics import codec, floats, noise, scales
from jax_mxquant._spec.encodings import Stored
from jax_mxquant._spec.schemes import Scheme

_TILE = (BLOCK, TILE_BLOCKS, BLOCK)  # rows, blocks, columns of a block
# A lane holds 8 neighbours, which is one 16-byte load, and a warp two whole 32x32 blocks.
# No maximum then crosses warps, and shared memory is not needed.
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((4, TILE_BLOCKS, BLOCK), (4, 2, BLOCK), (8,))),
    warp_dims=(-6,),
    lane_dims=(-4, -3, -2),
    vector_dim=-1,
)
# For each block shape, the axes of a tile that its scales keep.
_SCALE_AXES: dict[tuple[int, ...], tuple[int, ...]] = {(-1,): (0, 1), (-2,): (1, 2), (-2, -1): (1,)}


def quantize(
    x: Array,
    row_counters: Sequence[Array],
    schemes: Sequence[Scheme],
    *,
    fake: bool,
    native: bool,
    interpret: Any,
) -> Any:
    """A `Stored` of codes and scale bytes for each scheme, or with `fake` the dequantized values.

    Args:
      x: `[rows, blocks, 32]`, at least one tile in size.
      row_counters: for stochastic rounding, `noise.counters` at the start of each row.
    """
    rows, blocks, _ = x.shape
    tiles_across = pl.cdiv(blocks, TILE_BLOCKS)
    code_dtype = jnp.uint4 if schemes[0].format.packed else jnp.uint8

    def kernel(x_ref: Any, *refs: Any) -> None:
        counter_refs, output_refs = refs[: len(row_counters)], iter(refs[len(row_counters) :])
        tile = lax.axis_index("tile")
        tile_row, tile_column = lax.div(tile, tiles_across), lax.rem(tile, tiles_across)
        # The last tile overlaps its neighbour, and both write the same bytes there.
        first_block = jnp.minimum(tile_column * TILE_BLOCKS, blocks - TILE_BLOCKS)
        down = pl.ds(jnp.minimum(tile_row * BLOCK, rows - BLOCK), BLOCK)
        across = pl.ds(first_block, TILE_BLOCKS)

        values = plgpu.load(x_ref.at[down, across], layout=_LAYOUT, optimized=False)
        bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
        draws = (
            _noise([ref.at[down] for ref in counter_refs], first_block) if counter_refs else None
        )
        for scheme in schemes:
            kept = _SCALE_AXES[scheme.blocks.axes]
            largest = bits & floats.MAGNITUDE
            for axis in (2, 0):
                largest = largest if axis in kept else largest.max(axis)
            scale, _ = scales.of(scheme.format).choose(largest, scheme, x.dtype)
            operands = (bits, _spread(scale, kept), draws)
            if fake:
                _store(
                    next(output_refs).at[down, across],
                    codec.round_trip(scheme, x.dtype, *operands, native=native),
                )
                continue
            _store(
                next(output_refs).at[down, across], codec.encode(scheme, *operands, native=native)
            )
            _store(next(output_refs).at[down if 0 in kept else tile_row, across], scale)

    outputs = []
    for scheme in schemes:
        kept = _SCALE_AXES[scheme.blocks.axes]
        scale_shape = (rows if 0 in kept else rows // BLOCK, blocks, *[BLOCK] * (2 in kept))
        outputs += [
            jax.ShapeDtypeStruct(x.shape, code_dtype),
            jax.ShapeDtypeStruct(scale_shape, jnp.uint8),
        ]
    results = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype)] if fake else outputs,
        # One axis, since CUDA limits the others to 65535.
        grid=(pl.cdiv(rows, BLOCK) * tiles_across,),
        grid_names=("tile",),
        interpret=interpret,
    )(x, *row_counters)
    return results[0] if fake else list(map(Stored, results[::2], results[1::2]))


def _spread(values: Array, axes: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, _TILE, axes), _LAYOUT)


def _noise(row_refs: Sequence[Any], first_block: Array) -> Array:
    per_row = _LAYOUT.reduce((1, 2))
    start, stride = (
        _spread(plgpu.load(ref, layout=per_row, optimized=False), (0,)) for ref in row_refs
    )
    block, within = (
        plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, _TILE, axis), _LAYOUT) for axis in (1, 2)
    )
    column = (first_block + block) * BLOCK + within
    return noise.uniform(start + column.astype(jnp.uint32) * stride)


def _store(ref: Any, values: Array) -> None:
    _compat.mosaic_store(ref, values.astype(ref.dtype))
