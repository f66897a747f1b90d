"""A product's operands as the matrices that MX matrix units take: one summed axis, in blocks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jax_mxquant._numerics import packing
from jax_mxquant._numerics.axes import pad_to_multiple, repeat
from jax_mxquant._spec.encodings import Encoding
from jax_mxquant._spec.formats import Format
from jax_mxquant._spec.products import Axes, Dot
from jax_mxquant._spec.schemes import Blocks, Shape


@dataclasses.dataclass(frozen=True)
class Side:
    """One operand as it will be multiplied, once the request's step has been applied."""

    axes: Axes
    shape: Shape
    dtype: np.dtype
    encoding: Encoding | None

    @classmethod
    def of(cls, request: Dot, side: int, operand: Any) -> "Side":
        axes, shape = request.axes[side], request.shape(side, operand)
        encoding, rounding = request.encodings[side], request.step.roundings[side]
        dtype = encoding.dtype if encoding else operand.dtype
        if request.step.rotation > 1:
            encoding, dtype = None, np.dtype(np.float32)
        if rounding:
            blocks = rounding.scheme(axes, len(shape)).blocks
            encoding = Encoding.of(rounding.format, blocks, dtype, shape)
        return cls(axes, shape, dtype, encoding)

    @property
    def format(self) -> Format | None:
        return self.encoding and self.encoding.format

    @property
    def block_size(self) -> int | None:
        return self.encoding and self.encoding.blocks.size

    @property
    def is_summed_last(self) -> bool:
        return self.axes.is_summed_last

    @property
    def blocked_axis(self) -> int:
        return self.axes.summed[-1] - len(self.shape)

    @property
    def run(self) -> int:
        """The length of the last summed axis, along which blocks start afresh."""
        return self.shape[self.blocked_axis]

    @property
    def has_gaps(self) -> bool:
        """Whether a short block would lie in the middle of the one summed axis."""
        return self.depth != self.run and self.run % (self.block_size or 1) != 0

    @property
    def depth(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes.summed)

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes.kept)

    def refusal(self) -> str | None:
        if not self.axes.are_foldable:
            return "it takes only operands whose axes fold into a matrix as they lie"
        if self.encoding and self.blocked_axis not in self.encoding.blocks.axes:
            return "it takes only blocks along the last summed axis"
        if self.encoding and self.encoding.spare_nibble:
            return "it takes FP4 only with an even last axis"
        return None

    def folded(self, leaf: Array, *, pads: bool = False, multiple: int | None = None) -> Array:
        """A leaf as a matrix, or a stack of them.

        With `pads`, zeros first fill the last block of the elements, or of so many `multiple`.
        """
        if pads:
            size = multiple or self.block_size or 1
            is_packed = self.blocked_axis == -1 and self.format and self.format.packed
            leaf = pad_to_multiple(leaf, size // 2 if is_packed else size, self.blocked_axis)
        return leaf.reshape(self.axes.folded_shape(leaf.shape))

    def scales(self, operand: Any) -> Array:
        """Folded, with one for each block along the summed axis, also if the operand has tiles."""
        assert self.encoding
        (blocked, size), scale = self.encoding.blocks, packing.compact(operand, self.encoding).scale
        across = Blocks(tuple(axis for axis in blocked if axis != self.blocked_axis), size)
        return self.folded(repeat(scale, across, self.shape))


def refusal(request: Dot, sides: Sequence[Side]) -> str | None:
    """Why no matrix unit can do the product, if none can."""
    if request.ragged:
        return "it takes no ragged product"
    if any(0 in side.shape for side in sides):
        return "it takes no empty array"
    if request.out_sharding is not None and request.out_sharding.spec.unreduced:
        return "it gives no unreduced result"
    return next(filter(None, map(Side.refusal, sides)), None)


def result(request: Dot, sides: Sequence[Side], product: Array) -> Array:
    """From the product of the matrices."""
    product = product * request.gain if request.gain > 1 else product
    shape = request.by_result_axis(*(side.shape for side in sides))
    return product.astype(request.dtype).reshape(shape)
