"""What stored bytes mean, and the shapes in which they lie."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_mxquant._spec.formats import Format
from jax_mxquant._spec.schemes import Blocks, Shape


class Stored(NamedTuple):
    """The leaves of an MX array, or their types."""

    data: Any
    scale: Any  # one byte for each block
    tensor_scale: Any = None  # float32, in the shape `Blocks.line_shape`


class Encoding(NamedTuple):
    """The static part of an MX array. It holds no sizes, so vmap and scan can change them."""

    format: Format
    blocks: Blocks
    dtype: np.dtype
    spare_nibble: bool
    # How far each blocked axis reaches into a short last block. Leaves that were joined after one
    # may fit each other in shape, and then only this tells. None is unknown, and matches anything.
    remainders: tuple[int, ...] | None = None

    @classmethod
    def of(cls, format: Format, blocks: Blocks, dtype: np.dtype, shape: Shape) -> "Encoding":
        spare_nibble = has_spare_nibble(shape[-1], format)
        return cls(format, blocks, dtype, spare_nibble, blocks.remainders(shape))

    def shape(self, data: Any) -> Shape:
        """That of the values which `data` holds."""
        return unpacked_shape(data.shape, self.format, self.spare_nibble)

    def granule(self, axis: int) -> int:
        """The leaves can be cut at multiples of this along a negative axis."""
        return math.lcm(self.blocks.granule(axis), 1 + (axis == -1 and self.format.packed))

    def in_bytes(self, stored: Any) -> tuple[Any, "Encoding"]:
        """The same with uint8 elements, for what a loop slices or stacks.

        On the CPU, XLA converts all of an FP8 array to read or write a part of it.
        """
        element = self.format.element._replace(storage=np.dtype(np.uint8))
        encoding = self._replace(format=self.format._replace(element=element))
        return stored._replace(data=stored.data.view(np.uint8)), encoding

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Encoding)
            and self[:-1] == other[:-1]
            and (self.remainders == other.remainders or None in (self.remainders, other.remainders))
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:-1])


def packed_shape(shape: Shape, format: Format) -> Shape:
    return (*shape[:-1], (shape[-1] + 1) // 2) if format.packed else shape


def unpacked_shape(packed: Shape, format: Format, spare_nibble: bool = False) -> Shape:
    return (*packed[:-1], 2 * packed[-1] - spare_nibble) if format.packed else tuple(packed)


def has_spare_nibble(columns: int, format: Format) -> bool:
    if format.packed and jax.export.is_symbolic_dim(columns % 2):
        raise ValueError(
            f"a symbolic last axis of {format} must be known to be even or odd, as 2*n is; "
            f"got {columns}"
        )
    return format.packed and bool(columns % 2)


def paired_shape(shape: Shape, block_size: int, axis: int) -> Shape:
    """That of the operators' scales along an axis."""
    return (*Blocks((axis,), 2 * block_size).scale_shape(shape), 2)


def stored_types(shape: Shape, format: Format, blocks: Blocks) -> Stored:
    tensor_scale = jax.ShapeDtypeStruct(blocks.line_shape(shape), np.float32)
    return Stored(
        jax.ShapeDtypeStruct(packed_shape(shape, format), format.element.storage),
        jax.ShapeDtypeStruct(blocks.scale_shape(shape), np.uint8),
        tensor_scale if format.has_tensor_scale else None,
    )
