"""Follows weights through a jaxpr, without running it, to find the products that they reach."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jax_mxquant import _compat
from jax_mxquant._models import calls, equations, tracing
from jax_mxquant._models.equations import AxisMap, Multiplication, dtype_of, is_row, shape_of
from jax_mxquant._spec.formats import FLOAT_DTYPES
from jax_mxquant._spec.products import RHS, SIDES
from jax_mxquant._spec.schemes import Shape


class View(NamedTuple):
    """How a value shows a leaf: for each of its axes, those of the leaf that it runs along."""

    leaf: int
    axes: tuple[frozenset[int], ...]

    def along(self, axes: Sequence[int]) -> frozenset[int]:
        return frozenset().union(*(self.axes[axis] for axis in axes))


@dataclasses.dataclass(frozen=True)
class Weight:
    views: frozenset[View]  # several after a `cond`
    is_stored: bool
    is_row: bool = False  # Beside a matrix, a row of a table is the input.

    def mapped(self, axes: AxisMap, old: Shape, new: Shape) -> "Weight":
        views = frozenset(View(view.leaf, tuple(map(view.along, axes))) for view in self.views)
        return Weight(views, self.is_stored, self.is_row or is_row(new) > is_row(old))

    @property
    def leaves(self) -> frozenset[int]:
        return frozenset(view.leaf for view in self.views)


@dataclasses.dataclass(frozen=True)
class Changed:
    """What was computed from weights, and might be used as one, such as `w * mask`."""

    leaves: frozenset[int]
    where: str = dataclasses.field(compare=False)


# What comes from a product or a lookup. Mixed with it, a weight is a bias or the like.
_ACTIVATION = "activation"
Mark: TypeAlias = Any  # one of those three, or None


class Site(NamedTuple):
    """A product with a weight."""

    multiplication: Multiplication
    side: int
    is_stored: bool
    is_alone: bool  # Otherwise the other operand is a weight too, and is not quantized.

    @property
    def is_switched(self) -> bool:
        return self.is_stored or (self.is_alone and not self.multiplication.is_ours)


# By the number of an equation: its `Site`, or the plan for each jaxpr that it calls. It names no
# leaf, so that layers which share a jaxpr share a plan.
Plan: TypeAlias = tuple[tuple[int, Any], ...]


class Use(NamedTuple):
    weight: Weight
    site: Site
    eqn: JaxprEqn


def has_sites(plan: Plan) -> bool:
    return any(isinstance(step, Site) or any(map(has_sites, step)) for _, step in plan)


@dataclasses.dataclass
class Findings:
    uses: list[Use] = dataclasses.field(default_factory=list)
    looked_up: set[int] = dataclasses.field(default_factory=set)
    lost: dict[int, str] = dataclasses.field(default_factory=dict)  # with where that happened
    plan: Plan = ()
    origins: Sequence[int | None] = ()  # for each result, the leaf that it merely is

    def describe_lost(self, leaves: Sequence[tracing.Leaf]) -> str:
        places: dict[str, list[str]] = {}
        for leaf, where in self.lost.items():
            places.setdefault(where, []).append(leaves[leaf].path)
        return "".join(
            f"\n{tracing.listed(paths)} cannot be followed into {where}."
            for where, paths in places.items()
        )

    def warn_of_lost(self, leaves: Sequence[tracing.Leaf], consequence: str) -> None:
        if self.lost:
            warnings.warn(consequence + self.describe_lost(leaves), stacklevel=3)


def follow(traced: tracing.Traced) -> Findings:
    def mark(number: int, leaf: tracing.Leaf) -> Mark:
        axes = tuple(frozenset([axis]) for axis in range(leaf.value.ndim))
        return Weight(frozenset([View(number, axes)]), leaf.is_stored) if leaf.is_weight else None

    found, inputs = Findings(), [mark(*each) for each in enumerate(traced.leaves)]
    found.plan, results = _walk(traced.jaxpr, inputs, found)
    numbers = {mark: number for number, mark in enumerate(inputs) if mark}
    found.origins = list(map(numbers.get, results))
    return found


def _walk(closed: Any, inputs: Sequence[Mark], found: Findings) -> tuple[Plan, list[Mark]]:
    jaxpr, _ = _compat.opened(closed)
    marks, plan = dict(zip(jaxpr.invars, inputs, strict=True)), []

    def read(variables: Sequence[Any]) -> list[Mark]:
        return [None if isinstance(var, Literal) else marks.get(var) for var in variables]

    for number, eqn in enumerate(jaxpr.eqns):
        operands, step = read(eqn.invars), None
        if any(isinstance(mark, Weight | Changed) for mark in operands):
            step, results = _rule(eqn)(eqn, operands, found)
        else:
            results = [_ACTIVATION if any(operands) else None] * len(eqn.outvars)
        marks.update(zip(eqn.outvars, results, strict=True))
        plan += [(number, step)] * (step is not None)
    return tuple(plan), read(jaxpr.outvars)


def _rule(eqn: JaxprEqn) -> Callable[[JaxprEqn, list[Mark], Findings], tuple[Any, list[Mark]]]:
    if calls.bodies(eqn):
        return {"scan": _scan, "while": _while, "cond": _cond}.get(eqn.primitive.name, _call)
    return _product if equations.multiplication(eqn) else _other


def _changed(eqn: JaxprEqn, operands: Sequence[Mark]) -> Changed | None:
    earlier = [mark for mark in operands if isinstance(mark, Changed)]
    weights = [mark for mark in operands if isinstance(mark, Weight) and not mark.is_row]
    marks: list[Any] = [*earlier, *weights]
    if not marks:
        return None
    where = earlier[0].where if earlier else equations.describe(eqn)
    return Changed(frozenset().union(*(mark.leaves for mark in marks)), where)


def _lose(eqn: JaxprEqn, operands: Sequence[Mark], found: Findings) -> tuple[None, list[Mark]]:
    for changed in filter(None, (_changed(eqn, [mark]) for mark in operands)):
        found.lost = dict.fromkeys(sorted(changed.leaves), changed.where) | found.lost
    return None, [_ACTIVATION] * len(eqn.outvars)


def _product(eqn: JaxprEqn, operands: list[Mark], found: Findings) -> tuple[Any, list[Mark]]:
    product = equations.multiplication(eqn)
    assert product
    sides = [side for side in SIDES if isinstance(operands[side], Weight)]
    sides = [side for side in sides if not operands[side].is_row] or sides
    typed = [*eqn.outvars, *(eqn.invars[side] for side in sides)]
    is_float = all(dtype_of(var) in FLOAT_DTYPES for var in typed)
    if not sides or not is_float or (product.is_ragged and RHS not in sides):
        # Two changed values are attention's, after a table of positions was added.
        is_fine = product.is_ours or all(isinstance(mark, Changed) for mark in operands)
        return _lose(eqn, [] if is_fine else operands, found)
    side = (
        RHS if product.is_ragged else max(sides, key=lambda each: (operands[each].is_stored, each))
    )
    site = Site(product, side, operands[side].is_stored, is_alone=len(sides) == 1)
    if site.is_alone or site.is_stored:
        found.uses.append(Use(operands[side], site, eqn))
        return site, [_ACTIVATION]
    return None, [_changed(eqn, operands)]


def _other(eqn: JaxprEqn, operands: list[Mark], found: Findings) -> tuple[None, list[Mark]]:
    name, first = eqn.primitive.name, operands[0]
    if name in equations.COPIES and jnp.issubdtype(
        eqn.params.get("new_dtype", float), jnp.floating
    ):
        return None, operands
    if isinstance(first, Weight) and (axes := equations.axis_map(eqn)) is not None:
        old = shape_of(eqn.invars[0])
        parts = [eqn.params.get("slice_sizes", shape_of(var)) for var in eqn.outvars]
        if name in equations.SLICES and any(map(is_row, parts)) and not is_row(old):
            found.looked_up |= first.leaves
            if name == "gather":
                return None, [_ACTIVATION]
        return None, [first.mapped(axes, old, shape_of(var)) for var in eqn.outvars]
    if equations.may_multiply(eqn):
        return _lose(eqn, operands, found)
    if name == "select_n" and all(isinstance(mark, Weight) for mark in operands[1:]):
        return None, [_either(eqn, operands[1:])]  # which is what vmap makes of a `cond`

    def result(var: Any) -> Mark:
        """What is broadcast and added is a bias, and what is reduced is a statistic."""
        size, is_resized = math.prod(shape_of(var)), name in equations.RESIZES
        pairs = zip(operands, eqn.invars, strict=True)
        whole = [mark for mark, own in pairs if is_resized or math.prod(shape_of(own)) == size]
        if _ACTIVATION in whole:
            return _ACTIVATION
        changed = _changed(eqn, operands if name in ("mul", "div") else whole)
        return changed or (_ACTIVATION if _ACTIVATION in operands else None)

    return None, list(map(result, eqn.outvars))


def _either(eqn: JaxprEqn, marks: Sequence[Mark]) -> Mark:
    """The mark of a value that is one of several."""
    if all(isinstance(mark, Weight) and mark.is_stored == marks[0].is_stored for mark in marks):
        views = frozenset().union(*(mark.views for mark in marks))
        return Weight(views, marks[0].is_stored, all(mark.is_row for mark in marks))
    return _ACTIVATION if _ACTIVATION in marks else _changed(eqn, marks)


def _call(eqn: JaxprEqn, operands: list[Mark], found: Findings) -> tuple[Any, list[Mark]]:
    plan, results = _walk(calls.bodies(eqn)[0], operands, found)
    return (plan,), results


def _cond(eqn: JaxprEqn, operands: list[Mark], found: Findings) -> tuple[Any, list[Mark]]:
    walks = [_walk(branch, operands[1:], found) for branch in eqn.params["branches"]]
    plans, results = zip(*walks, strict=True)
    return plans, [_either(eqn, marks) for marks in zip(*results, strict=True)]


def _carried(
    eqn: JaxprEqn, body: Any, fixed: list[Mark], carry: list[Mark], scanned: list[Mark]
) -> list[Mark]:
    """The marks that hold for a loop's state at every step."""
    while any(isinstance(mark, Weight | Changed) for mark in carry):
        _, results = _walk(body, fixed + carry + scanned, Findings())
        merged = [_either(eqn, pair) for pair in zip(carry, results, strict=False)]
        if merged == carry:
            break
        carry = merged
    return carry


def _scan(eqn: JaxprEqn, operands: list[Mark], found: Findings) -> tuple[Any, list[Mark]]:
    def shifted(mark: Mark, outer: Any, *, inwards: bool) -> Mark:
        if not isinstance(mark, Weight):
            return mark
        shape = shape_of(outer)
        if inwards:
            return mark.mapped([[axis] for axis in range(1, len(shape))], shape, shape[1:])
        return mark.mapped([[], *([axis] for axis in range(len(shape) - 1))], shape, shape)

    body, (fixed, carry, xs) = eqn.params["jaxpr"], _compat.scan_operands(eqn, operands)
    variables = _compat.scan_operands(eqn, eqn.invars)[2]
    xs = [shifted(*pair, inwards=True) for pair in zip(xs, variables, strict=True)]
    carry = _carried(eqn, body, fixed, carry, xs)
    plan, results = _walk(body, fixed + carry + xs, found)
    ys = zip(results[len(carry) :], eqn.outvars[len(carry) :], strict=True)
    last = [_either(eqn, pair) for pair in zip(carry, results, strict=False)]
    return (plan,), last + [shifted(*pair, inwards=False) for pair in ys]


def _while(eqn: JaxprEqn, operands: list[Mark], found: Findings) -> tuple[Any, list[Mark]]:
    for_test, for_body, carry = _compat.while_operands(eqn, operands)
    carry = _carried(eqn, eqn.params["body_jaxpr"], for_body, carry, [])
    test, _ = _walk(eqn.params["cond_jaxpr"], for_test + carry, found)
    body, results = _walk(eqn.params["body_jaxpr"], for_body + carry, found)
    return (test, body), [_either(eqn, pair) for pair in zip(carry, results, strict=True)]
