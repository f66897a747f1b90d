"""The request for a product, with all that its derivatives need to know."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jax_mxquant._spec.encodings import Encoding
from jax_mxquant._spec.formats import Format
from jax_mxquant._spec.schemes import Blocks, Scheme, Shape

_T = TypeVar("_T")
LHS, RHS = SIDES = 0, 1


class Axes(NamedTuple):
    """The parts that an operand's axes play. A product's result has the batch axes, then the kept
    axes of lhs, then those of rhs. Every operand has a kept and a summed axis."""

    batch: tuple[int, ...]
    kept: tuple[int, ...]
    summed: tuple[int, ...]

    @classmethod
    def of(cls, ndim: int, batch: Sequence[int], summed: Sequence[int]) -> "Axes":
        kept = tuple(axis for axis in range(ndim) if axis not in (*batch, *summed))
        return cls(tuple(batch), kept, tuple(summed))

    def transposed(self) -> "Axes":
        return Axes(self.batch, self.summed, self.kept)

    def after_inserting(self, position: int) -> "Axes":
        """The same axes, once there is a new one at `position`."""
        return Axes(*(tuple(axis + (axis >= position) for axis in part) for part in self))

    @property
    def is_summed_last(self) -> bool:
        return self.summed[0] > self.kept[0]

    @property
    def are_foldable(self) -> bool:
        """Whether the batch axes come first, and the kept ones all before or after the summed."""
        batch, kept, summed = self
        in_order = tuple(range(len(batch + kept + summed)))
        return in_order in (batch + kept + summed, batch + summed + kept)

    def folded(self) -> "Axes":
        """The axes of `folded_shape`."""
        count = int(bool(self.batch))
        return Axes.of(count + 2, range(count), [count + self.is_summed_last])

    def folded_shape(self, shape: Shape) -> Shape:
        """`[batch, rows, columns]`, or without `batch` if there is none."""
        batch, split = len(self.batch), max(self.kept[0], self.summed[0])
        parts = [shape[:batch]] * bool(batch) + [shape[batch:split], shape[split:]]
        return tuple(map(math.prod, parts))


class Rounding(NamedTuple):
    """How one operand of one product is quantized."""

    format: Format
    block_size: int
    scale_rule: str | None
    round_mode: str
    tiles: bool
    role: str  # its place in the recipe, such as "forward.lhs"
    is_weight: bool
    is_twinned: bool = False  # see `Quantize`

    @property
    def is_stochastic(self) -> bool:
        return self.round_mode == "stochastic"

    def is_twin_of(self, other: "Rounding") -> bool:
        is_same = other._replace(role=self.role, is_twinned=self.is_twinned) == self
        return is_same and not (self.tiles or self.is_stochastic)

    def scheme(self, axes: Axes, ndim: int) -> Scheme:
        blocked = axes.summed[-1:] + axes.kept[-1:] * self.tiles
        blocks = Blocks(tuple(sorted(axis - ndim for axis in blocked)), self.block_size)
        # Each matrix of a weight has its own tensor scale. Tokens share one, however they lie.
        rank = blocks.tensor_rank(ndim) if self.is_weight else ndim - min(axes.kept + axes.summed)
        return Scheme(self.format, blocks, self.scale_rule, self.round_mode, rank)


class Step(NamedTuple):
    """One of a layer's three products."""

    roundings: tuple[Rounding | None, Rounding | None] = (None, None)
    rotation: int = 1  # the size of a Hadamard rotation along the last summed axis

    @property
    def granule(self) -> int:
        """The shortest run along the last summed axis that holds whole blocks and rotations."""
        return math.lcm(self.rotation, *(each.block_size for each in self.roundings if each))

    def without(self, side: int) -> "Step":
        return self._replace(roundings=replaced(self.roundings, side, None))


PLAIN = Step()


class Ragged(enum.Enum):
    """Axis 0 of lhs holds tokens, in groups that lie one after the other."""

    KEPT = "each group is multiplied by its own matrix, along axis 0 of rhs"
    SUMMED = "rhs holds tokens too, and each group sums to one matrix of the result"


@dataclasses.dataclass(frozen=True)
class Dot:
    """A product. The operands are lhs and rhs, each an array or a `Stored`; a key or None; and the
    group sizes or None. Any axes of the key come from vmap, and lead both lhs and rhs."""

    axes: tuple[Axes, Axes]
    dtype: np.dtype
    encodings: tuple[Encoding | None, Encoding | None] = (None, None)
    step: Step = PLAIN
    # The steps that give each side its gradient. The result's gradient takes that side's place.
    gradients: tuple[Step, Step] = (PLAIN, PLAIN)
    # Where this product is a tangent: how the result's gradient is quantized when it is transposed.
    cotangent: Rounding | None = None
    derived: bool = False  # Once differentiation has made it, it is mapped as a loop would be.
    saved: bool = False  # whether its stored operand is one that the forward pass made
    gain: int = 1  # a factor on the result
    ragged: Ragged | None = None
    precision: Any = None
    out_sharding: Any = None

    name = "mx_dot"

    def replace(self, **changes: Any) -> "Dot":
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        fields = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Dot({', '.join(f'{f.name}={getattr(self, f.name)}' for f in fields)})"

    @property
    def roundings(self) -> list[Rounding]:
        """All that it or its derivatives may apply."""
        steps = (self.step, *self.gradients)
        return [r for r in (self.cotangent, *(r for step in steps for r in step.roundings)) if r]

    @property
    def dimension_numbers(self) -> Any:
        left, right = self.axes
        return (left.summed, right.summed), (left.batch, right.batch)

    @property
    def result_axes(self) -> Axes:
        """Those of the result, as the lhs of the product that gives lhs its gradient."""
        left, right = self.axes
        first = len(left.batch)
        second = first + len(left.kept)
        parts = range(first), range(first, second), range(second, second + len(right.kept))
        return Axes(*map(tuple, parts))

    def folded(self) -> "Dot":
        """The same product, of operands in their `Axes.folded_shape`."""
        return self.replace(axes=tuple(axes.folded() for axes in self.axes))

    def shape(self, side: int, operand: Any) -> Shape:
        encoding = self.encodings[side]
        return encoding.shape(operand.data) if encoding else tuple(operand.shape)

    def by_result_axis(self, lhs: Sequence[_T], rhs: Sequence[_T]) -> list[_T]:
        """From something for each axis of the operands, the same for the axes that they give."""
        left, right = self.axes
        return [*(lhs[axis] for axis in left.batch + left.kept), *(rhs[a] for a in right.kept)]

    def result_types(self, lhs: Any, rhs: Any, key: Any, group_sizes: Any) -> Any:
        groups = group_sizes.shape if self.ragged is Ragged.SUMMED else ()
        shape = self.by_result_axis(self.shape(LHS, lhs), self.shape(RHS, rhs))
        return jax.ShapeDtypeStruct((*groups, *shape), self.dtype)


def replaced(pair: tuple[Any, Any], side: int, value: Any) -> tuple[Any, Any]:
    return (pair[LHS], value) if side == RHS else (value, pair[RHS])


def ordered(axes: Sequence[int], by: Sequence[int]) -> list[int]:
    """The axes, sorted by their partners in `by`."""
    return [axis for _, axis in sorted(zip(by, axes, strict=True))]
