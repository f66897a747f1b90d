"""Where a tile's elements lie in registers, and the steps of the kernel that depend on it."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_mxquant._backends.gpu.geometry import BLOCK, RUN, WARPS, Tile
from jax_mxquant._numerics import floats, noise

Axes = tuple[int, ...]  # of `Tile.shape`: rows, blocks, runs of a block, elements of a run


def load(tile: Tile, ref: Any) -> Array:
    """A tile, or one number for each of its rows."""
    layout = _layout(tile) if ref.ndim > 1 else _layout(tile).reduce((1, 2, 3))
    return plgpu.load(ref, layout=layout, optimized=False)


def widen(values: Array) -> Array:
    """`floats.float32_bits` in fewer instructions. Here there is no fusion to guard against."""
    return floats.as_bits(values.astype(jnp.float32))


def largest(values: Array, kept: Axes) -> Array:
    """The float32 bits of the largest magnitude, over all axes but those kept."""
    if 0 not in kept:  # Down the columns, two numbers of 16 bits are compared at once.
        values = lax.bitcast_convert_type(floats.magnitude_bits(values).max(0), values.dtype)
    bits = widen(values) & floats.MAGNITUDE
    return bits if 3 in kept else bits.max(-1).max(-1)


def spread(tile: Tile, values: Array, axes: Axes) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, tile.shape, axes), _layout(tile))


def draws(tile: Tile, first_block: Array, start: Array, stride: Array) -> Array:
    """The noise of each element, from `noise.counters` at the start of each row."""
    start, stride = (spread(tile, each, (0,)) for each in (start, stride))
    first_column = (first_block + _iota(tile, 1)) * BLOCK + _iota(tile, 2) * RUN
    start += first_column.astype(jnp.uint32) * stride
    return noise.uniform(start + _iota(tile, 3).astype(jnp.uint32) * stride)


def pack(tile: Tile, codes: Array) -> Array:
    """One word from each run of FP4 codes. Mosaic's own packing takes twice the integer work."""
    return ((codes & 15) << 4 * _iota(tile, 3)).sum(3)


def _iota(tile: Tile, axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, tile.shape, axis), _layout(tile))


def _layout(tile: Tile) -> Any:
    block = tile.shape[2:]
    all_warps, one_warp = (tile.step, tile.blocks, *block), (*tile.warp_shape, *block)
    spare = WARPS // (tile.warps_down * tile.warps_across)  # These repeat the work of the others.
    warps = {plgpu.Replicated(spare): spare, -8: tile.warps_down, -7: tile.warps_across}
    lanes = dict(zip((-4, -3, -2), one_warp[:3], strict=True))
    # Mosaic takes a layout only in its shortest form.
    return plgpu.Layout.TILED(
        plgpu.Tiling(tuple(dict.fromkeys([all_warps, one_warp]))),
        warp_dims=tuple(axis for axis, size in warps.items() if size > 1),
        lane_dims=tuple(axis for axis, size in lanes.items() if size > 1),
        vector_dim=-1,
    )
