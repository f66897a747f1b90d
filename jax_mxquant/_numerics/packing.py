"""Where bytes lie: FP4 two to a byte, and the operators' scales in pairs."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._numerics import axes
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.requests import Paired, Quantize
from jax_mxquant._spec.schemes import Blocks, Shape

_Codes = TypeVar("_Codes", Array, np.ndarray)


def pack(even: _Codes, odd: _Codes) -> _Codes:
    return (even | odd << 4).astype(jnp.uint8)


def pack_all(codes: Array) -> Array:
    pairs = axes.split(axes.pad_to_multiple(codes, 2, -1), -1, 2)
    return pack(pairs[..., 0], pairs[..., 1])


def unpack(data: _Codes) -> _Codes:
    """One code in each byte."""
    shifts = np.array([0, 4], np.uint8).reshape(*[1] * data.ndim, 2)
    return (data[..., None] >> shifts & 15).reshape(*data.shape[:-1], 2 * data.shape[-1])


def to_paired(scale: Array, blocks: Blocks, shape: Shape, axis: int) -> Array:
    """The operators' layout. Along one axis of tiles, scales repeat across the other."""
    pairs = axes.split(axes.pad_to_multiple(scale, 2, axis), axis, 2)
    across = Blocks(tuple(other - 1 for other in blocks.axes if other != axis), blocks.size)
    return axes.repeat(jnp.moveaxis(pairs, axis, -1), across, (*shape, 2)).view(jnp.float8_e8m0fnu)


def from_paired(paired: Array, blocks: Blocks, shape: Shape, axis: int) -> Array:
    """Undoes `to_paired`, and gives bytes."""
    scale = axes.merge(jnp.moveaxis(paired.view(jnp.uint8), -1, axis), axis)
    for other in set(blocks.axes) - {axis}:
        scale = lax.slice_in_dim(scale, 0, None, blocks.size, other)
    return axes.first(scale, blocks.count(shape[axis]), axis)


def compact(operand: Stored | Paired, encoding: Encoding) -> Stored:
    if isinstance(operand, Stored):
        return operand
    axis, shape = max(operand.scales), encoding.shape(operand.data)
    return Stored(operand.data, from_paired(operand.scales[axis], encoding.blocks, shape, axis))


def arrange(request: Quantize, stored: list[Stored], shape: Shape) -> list[Stored] | list[Paired]:
    """The results of a request, with scales in the layout that it asks for."""
    if not request.in_pairs:
        return stored
    all_blocks = (scheme.blocks for scheme in request.schemes)
    return [
        Paired(data, {axis: to_paired(scale, blocks, shape, axis) for axis in blocks.axes})
        for (data, scale, _), blocks in zip(stored, all_blocks, strict=True)
    ]
