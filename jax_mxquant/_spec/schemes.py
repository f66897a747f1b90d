"""What to compute: a format, a block shape, a scale rule and a rounding mode."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxquant._spec.formats import Format

SCALE_RULES = ("floor", "rceil", "ceil", "even")
ROUND_MODES = ("rint", "round", "floor", "stochastic")
# The scale rules of the operators' scale_alg=2, with their dst_type_max.
DST_TYPE_MAX_RULES = {"max6": 6.0, "max7": 7.0}

Shape = tuple[int, ...]


class Blocks(NamedTuple):
    """Blocks of `size` along one axis, or square tiles over two.

    The axes are negative and ascending, so that new leading axes leave them as they are.
    """

    axes: tuple[int, ...]
    size: int

    @property
    def are_tiles(self) -> bool:
        return len(self.axes) == 2

    def granule(self, axis: int, count: int = 1) -> int:
        """The length of `count` blocks along a negative axis, or 1 if none run along it."""
        return count * self.size if axis in self.axes else 1

    def count(self, length: int) -> int:
        return (length + self.size - 1) // self.size

    def remainders(self, shape: Shape) -> tuple[int, ...] | None:
        """The length of a short last block on each axis. Symbolic shapes may leave it unknown."""
        remainders = tuple(shape[axis] % self.size for axis in self.axes)
        return None if any(map(jax.export.is_symbolic_dim, remainders)) else remainders

    def scale_shape(self, shape: Shape) -> Shape:
        axes = range(-len(shape), 0)
        return tuple(
            self.count(length) if axis in self.axes else length
            for axis, length in zip(axes, shape, strict=True)
        )

    def tensor_rank(self, ndim: int) -> int:
        """How many of the last axes share a tensor scale: a matrix, or all that blocks span."""
        return max(min(ndim, 2), -self.axes[0])

    def line_shape(self, shape: Shape) -> Shape:
        """The shape in which a tensor scale is stored: once for each row or column of blocks.

        So it is indexed, mapped and transposed like the other leaves.
        """
        return tuple(1 if axis in self.axes else shape[axis] for axis in range(-len(shape), 0))

    def __str__(self) -> str:
        if self.are_tiles:
            return f"{self.size}x{self.size} tiles over axes {self.axes}"
        return f"blocks of {self.size} along axis {self.axes[0]}"


class Scheme(NamedTuple):
    """Everything that decides the bytes of a quantized array, but for the input and the key."""

    format: Format
    blocks: Blocks
    scale_rule: str | None = "floor"  # None where the format has a rule of its own
    round_mode: str = "rint"
    tensor_rank: int = 2  # how many of the last axes share a tensor scale

    def along(self, *axes: int) -> "Scheme":
        return self._replace(blocks=Blocks(axes, self.blocks.size))

    def folded(self) -> "Scheme":
        """The same blocks, once all axes after the first blocked one are folded into one."""
        return self if -1 in self.blocks.axes else self.along(-2)

    def scale_threshold(self, dtype: np.dtype) -> float:
        """The scale doubles when the significand of a block's maximum is above this."""
        last_bit = 2.0**-23
        assert self.scale_rule
        if self.scale_rule in DST_TYPE_MAX_RULES:
            # The vendor rounds a float16 maximum to bfloat16 before it compares.
            slack = 2.0**-8 if dtype == jnp.float16 else 0.0
            return _significand(DST_TYPE_MAX_RULES[self.scale_rule]) + slack
        return {
            # The OCP rule: the maximum may saturate.
            "floor": 2 - last_bit,
            # The smallest scale under which nothing saturates.
            "rceil": _significand(self.format.element.largest),
            # The maximum is rounded up to a power of two.
            "ceil": 1.0,
            # The maximum is rounded to the format's precision; a tie goes up.
            "even": 2 - 2.0 ** -(self.format.element.mantissa_bits + 1) - last_bit,
        }[self.scale_rule]


def _significand(value: float) -> float:
    return 2 * math.frexp(value)[0]
