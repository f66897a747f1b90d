"""Runs a jaxpr again, and hands each product in a plan to a function of the caller's."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jax_mxquant import _compat
from jax_mxquant._models import calls, equations
from jax_mxquant._models.following import Plan, Site, has_sites
from jax_mxquant._models.standins import StandIn, plain


class Multiply(Protocol):
    """It is hashable, and equal ones do the same."""

    def __call__(
        self, eqn: JaxprEqn, site: Site, operands: list[Any], key: Array | None
    ) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Program:
    closed: Any  # a jaxpr, with any constants
    plan: Plan
    multiply: Multiply

    def __call__(self, key: Array | None, *inputs: Any, constants: Any = None) -> list[Any]:
        """Inputs and results are arrays or `StandIn`s."""
        jaxpr, own = _compat.opened(self.closed)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*(constants or own), *inputs], strict=True)
        )
        steps, dead = dict(self.plan), _last_uses(jaxpr)

        def read(variables: Sequence[Any]) -> list[Any]:
            return [var.val if isinstance(var, Literal) else values[var] for var in variables]

        for number, eqn in enumerate(jaxpr.eqns):
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            with source, eqn.ctx.manager:
                results = self._run(eqn, steps.get(number), read(eqn.invars), key, number)
            values.update(zip(eqn.outvars, results, strict=True))
            for var in dead.get(number, ()):  # or an eager call would hold every activation
                del values[var]
        return read(jaxpr.outvars)

    def _run(self, eqn: JaxprEqn, step: Any, operands: list[Any], key: Any, number: int) -> Any:
        if isinstance(step, Site):
            return [self.multiply(eqn, step, operands, calls.folded(key, number))]
        has_stand_in = any(isinstance(operand, StandIn) for operand in operands)
        if step and (has_stand_in or any(map(has_sites, step))):
            jaxprs, (rule, _) = calls.bodies(eqn), calls.RULES[eqn.primitive.name]
            bodies = [Program(*pair, self.multiply) for pair in zip(jaxprs, step, strict=True)]
            return rule(eqn, calls.folded(key, number), operands, *bodies)
        if has_stand_in and (results := _moved(eqn, operands)) is not None:
            return results
        return _compat.bind(eqn, plain(operands) if has_stand_in else operands)


def _last_uses(jaxpr: Any) -> dict[int, list[Any]]:
    ends = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    last = {var: i for i, used in enumerate(ends) for var in used if not isinstance(var, Literal)}
    dead: dict[int, list[Any]] = {}
    for var, number in last.items():
        dead.setdefault(number, []).append(var)
    return dead


def _moved(eqn: JaxprEqn, operands: list[Any]) -> list[Any] | None:
    first, *others = operands
    if eqn.primitive.name == "optimization_barrier":
        return lax.optimization_barrier(operands)
    is_copy = eqn.primitive.name in equations.COPIES and not others
    if isinstance(first, StandIn) and (is_copy or equations.axis_map(eqn) is not None):
        return first.moved(eqn, plain(others))
    return None
