"""A scheme and the form of its results: what a primitive asks of a backend."""

import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant import layout
from jax_mxquant.scheme import Scheme, Shape


class Form(enum.StrEnum):
    """The values are the names of the primitives."""

    __hash__ = str.__hash__  # Enum's own is written in Python, and is paid for in each eager call.

    STORED = "mx_quantize"  # elements, scale bytes
    DUAL = "mx_quantize_dual"  # the same along axis -1, then along axis -2
    FAKE = "mx_fake_quantize"  # dequantized values
    AXIS_OPERATOR = "dynamic_mx_quant"  # y, mxscale
    TILE_OPERATOR = "dynamic_block_mx_quant"  # y, scale1, scale2


class Task(NamedTuple):
    form: Form
    scheme: Scheme

    @classmethod
    def operator(cls, scheme: Scheme) -> "Task":
        """The call of the operator that has the scheme's kind of blocks."""
        return cls(
            Form.TILE_OPERATOR if len(scheme.blocks.axes) == 2 else Form.AXIS_OPERATOR, scheme
        )

    @property
    def is_operator(self) -> bool:
        return self.form in (Form.AXIS_OPERATOR, Form.TILE_OPERATOR)

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        """One scheme for each time that the input is quantized."""
        if self.form is Form.DUAL:
            return self.scheme.along(-1), self.scheme.along(-2)
        return (self.scheme,)

    def result_types(self, shape: Shape, dtype: np.dtype) -> list[tuple[Shape, np.dtype]]:
        if self.form is Form.FAKE:
            return [(shape, dtype)]
        format, blocks = self.scheme.format, self.scheme.blocks
        elements = (layout.stored_shape(shape, format), format.storage)
        if self.is_operator:
            e8m0 = np.dtype(jnp.float8_e8m0fnu)
            shapes = [layout.paired_shape(shape, blocks.size, axis) for axis in blocks.axes[::-1]]
            return [elements, *((paired, e8m0) for paired in shapes)]
        scales = [(each.blocks.scale_shape(shape), np.dtype(np.uint8)) for each in self.schemes]
        return [result for scale in scales for result in (elements, scale)]

    def arrange(self, stored: list[Array], shape: Shape) -> list[Array]:
        """The task's results, from the elements and scale bytes of each scheme."""
        if not self.is_operator:
            return stored
        data, scale = stored
        return [data, *layout.to_paired(scale, self.scheme.blocks, shape)]

    def granule(self, axis: int) -> int:
        """Pieces cut along this negative axis at multiples of this can be quantized apart."""
        blocked = axis in self.scheme.blocks.axes
        block = self.scheme.blocks.size * (2 if self.is_operator else 1) if blocked else 1
        packed = axis == -1 and self.scheme.format.packed and self.form is not Form.FAKE
        return math.lcm(block, 2 if packed else 1)
