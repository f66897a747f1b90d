"""The orders in which tools lay out the bytes of elements and of scales, and how to undo them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_mxquant._numerics import packing
from jax_mxquant._spec.schemes import Shape

_Recode = Callable[[np.ndarray], np.ndarray]

_SWIZZLE_ROWS, _SWIZZLE_COLUMNS = 128, 4
_TWICE = np.uint8([0, 2, 4, 5, 6, 7, 7, 7, 8, 10, 12, 13, 14, 15, 15, 15])  # for each E2M1 code


class Packing(NamedTuple):
    """Each `length` elements of a row take a unit of `nbytes`.

    The functions map whole rows of bytes: as they are stored, and as an `MXArray` has them.
    """

    length: int
    nbytes: int
    decode: _Recode = np.asarray
    encode: _Recode = np.asarray
    scales: _Recode | None = None  # if they lie among the elements


def _units(rows: np.ndarray, *unit: int) -> np.ndarray:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // math.prod(unit), *unit)


def _rows(units: np.ndarray) -> np.ndarray:
    return units.reshape(*units.shape[:-2], math.prod(units.shape[-2:]))


def _swap_nibbles(rows: np.ndarray) -> np.ndarray:
    return rows << 4 | rows >> 4


def _decode_sixes(rows: np.ndarray) -> np.ndarray:
    a, b, c = np.moveaxis(_units(rows, 3), -1, 0)
    return _rows(np.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], -1) & 63)


def _encode_sixes(rows: np.ndarray) -> np.ndarray:
    a, b, c, d = np.moveaxis(_units(rows, 4), -1, 0)
    return _rows(np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1))


def _join_halves(blocks: np.ndarray) -> np.ndarray:
    """GGUF has the first half of a block in its low nibbles, and the second in its high ones."""
    even, odd = blocks[..., 0::2], blocks[..., 1::2]
    return np.concatenate([packing.pack(even & 15, odd), packing.pack(even >> 4, odd >> 4)], -1)


def _gguf_mxfp4(rows: np.ndarray) -> np.ndarray:
    units = _units(rows, 17)
    blocks = _join_halves(units[..., 1:])
    # There the scale 255 is not NaN, but twice 254. What saturates is beyond float32 anyway.
    top = units[..., 0] == 255
    blocks[top] = packing.pack(_TWICE[blocks[top] & 15], _TWICE[blocks[top] >> 4])
    return _rows(blocks)


def _gguf_mxfp4_scales(rows: np.ndarray) -> np.ndarray:
    return np.minimum(rows[..., ::17], 254)


def _gguf_nvfp4(rows: np.ndarray) -> np.ndarray:
    return _rows(_rows(_join_halves(_units(_units(rows, 36)[..., 4:], 8))))


def _gguf_nvfp4_scales(rows: np.ndarray) -> np.ndarray:
    scales = _rows(_units(rows, 36)[..., :4])
    return np.where(scales == 0x7F, 0, scales & 0x7F)  # They have no NaN, and no sign.


BYTES = Packing(1, 1)
NIBBLES = Packing(2, 1)
HIGH_NIBBLE_FIRST = Packing(2, 1, _swap_nibbles, _swap_nibbles)
SIXES = Packing(4, 3, _decode_sixes, _encode_sixes)  # a little-endian stream of bits
GGUF_MXFP4 = Packing(32, 17, _gguf_mxfp4, scales=_gguf_mxfp4_scales)
GGUF_NVFP4 = Packing(64, 36, _gguf_nvfp4, scales=_gguf_nvfp4_scales)


def swizzled_shape(shape: Shape) -> Shape:
    """Each matrix of scales is padded to whole tiles."""
    *leading, rows, columns = shape
    return (*leading, rows + -rows % _SWIZZLE_ROWS, columns + -columns % _SWIZZLE_COLUMNS)


def _exchange(padded: np.ndarray, *split: int) -> np.ndarray:
    """In a band of 128 rows, the four groups of 32 rows and the tiles change places."""
    bands = math.prod(padded.shape[:-1]) // _SWIZZLE_ROWS
    return padded.reshape(bands, *split, _SWIZZLE_COLUMNS).swapaxes(1, 3).reshape(padded.shape)


def swizzle(scales: np.ndarray) -> np.ndarray:
    """The order that NVIDIA's tensor cores read."""
    padded = np.zeros(swizzled_shape(scales.shape), np.uint8)
    padded[..., : scales.shape[-2], : scales.shape[-1]] = scales
    return _exchange(padded, 4, 32, padded.shape[-1] // _SWIZZLE_COLUMNS)


def unswizzle(stored: np.ndarray, shape: Shape) -> np.ndarray:
    padded = stored.reshape(swizzled_shape(shape))
    scales = _exchange(padded, padded.shape[-1] // _SWIZZLE_COLUMNS, 32, 4)
    return scales[..., : shape[-2], : shape[-1]]
