"""Makes each call, loop and branch of a jaxpr again, around other bodies and with its options.

A body is called as `body(key, *operands)`. It has the key of its own step, or None.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.layout import Format
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, Sharding

from jax_mxquant import _compat
from jax_mxquant._models.standins import StandIn, plain, scanned

Body: TypeAlias = Callable[..., list[Any]]

# Layers that shared a program still do, for as long as its jaxpr lives.
_PROGRAMS: weakref.WeakKeyDictionary[Any, dict[Any, Body]] = weakref.WeakKeyDictionary()


def folded(key: Array | None, number: Any) -> Array | None:
    return None if key is None else jax.random.fold_in(key, number)


def _call(eqn: JaxprEqn, key: Any, operands: list[Any], body: Body) -> Sequence[Any]:
    return body(key, *operands)


def _jit(eqn: JaxprEqn, key: Any, operands: list[Any], body: Any) -> Sequence[Any]:
    def placements(end: str) -> list[Any]:
        pairs = zip(eqn.params[f"{end}_layouts"], eqn.params[f"{end}_shardings"], strict=True)
        return [(Format(l, s) if l else s) if isinstance(s, Sharding) else None for l, s in pairs]  # noqa: E741

    # The leaves of a stand-in stay where they are, since they may not divide as its values do.
    inputs = zip(placements("in"), operands, strict=True)
    options = [(name, eqn.params[name]) for name in ("keep_unused", "inline")]
    donated = tuple(1 + i for i, gives in enumerate(eqn.params["donated_invars"]) if gives)
    options += [("donate_argnums", donated), ("name", eqn.params["name"])]
    placed = tuple(None if isinstance(operand, StandIn) else own for own, operand in inputs)
    settings = placed, tuple(placements("out")), eqn.params["compiler_options_kvs"]
    programs, identity = _PROGRAMS.setdefault(body.closed, {}), (body.plan, body.multiply)
    if (entry := (identity, settings, *options)) not in programs:
        weak = dataclasses.replace(body, closed=weakref.proxy(body.closed))
        programs[entry] = _jitted(weak, *settings, **dict(options))
    return programs[entry](key, *operands)


def _jitted(body: Body, inputs: Any, outputs: Any, flags: Any, name: str, **options: Any) -> Body:
    def function(*operands: Any) -> Any:
        results = zip(body(*operands), outputs, strict=True)
        return tuple(plain([each])[0] if placed else each for each, placed in results)

    function.__name__ = function.__qualname__ = name
    if any(inputs):
        options["in_shardings"] = None, *inputs
    if any(outputs):
        options["out_shardings"] = outputs
    return jax.jit(function, compiler_options=dict(flags) or None, **options)


def _checkpoint(eqn: JaxprEqn, key: Any, operands: list[Any], body: Body) -> Sequence[Any]:
    options = {name: eqn.params[name] for name in ("policy", "prevent_cse")}
    if eqn.params["differentiated"] and options["prevent_cse"]:
        # This is the second run, which XLA must not merge with the first.
        operands = lax.optimization_barrier(operands)
    return jax.checkpoint(lambda *operands: body(key, *operands), **options)(*operands)


def _shard_map(eqn: JaxprEqn, key: Any, operands: list[Any], body: Body) -> Sequence[Any]:
    mesh = eqn.params["mesh"]
    cuts = [
        operand.cut(NamedSharding(mesh, spec)) if isinstance(operand, StandIn) else (operand, spec)
        for operand, spec in zip(operands, eqn.params["in_specs"], strict=True)
    ]
    return jax.shard_map(
        lambda *operands: tuple(plain(body(key, *operands))),
        mesh=mesh,
        in_specs=tuple(specs for _, specs in cuts),
        out_specs=tuple(eqn.params["out_specs"]),
        axis_names=_compat.mapped_axes(eqn),
        check_vma=eqn.params["check_vma"],
    )(*(operand for operand, _ in cuts))


def _scan(eqn: JaxprEqn, key: Any, operands: list[Any], body: Body) -> Sequence[Any]:
    fixed, carry, xs = _compat.scan_operands(eqn, operands)
    scans = [each.scanned() if isinstance(each, StandIn) else scanned(each) for each in xs]

    def step(carry: list[Any], own: Any) -> Any:
        number, slices = own
        xs = [finish(each, number) for (_, finish), each in zip(scans, slices, strict=True)]
        results = body(folded(key, number), *fixed, *carry, *xs)
        return plain(results[: len(carry)]), results[len(carry) :]

    numbers, xs = jnp.arange(eqn.params["length"]), [whole for whole, _ in scans]
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, plain(carry), (numbers, xs), **options)
    return [*carry, *ys]


def _while(eqn: JaxprEqn, key: Any, operands: list[Any], test: Body, body: Body) -> Sequence[Any]:
    for_test, for_body, carry = _compat.while_operands(eqn, operands)

    def goes_on(state: Any) -> Array:
        [verdict] = test(folded(state[0], 0), *for_test, *state[1])
        return verdict

    def step(state: Any) -> Any:
        return folded(state[0], 1), plain(body(folded(state[0], 2), *for_body, *state[1]))

    [verdict] = _compat.opened(eqn.params["cond_jaxpr"])[0].outvars
    if not verdict.aval.shape:
        return lax.while_loop(goes_on, step, (key, plain(carry)))[1]

    def step_some(state: Any) -> Any:
        """Under vmap each example has its own verdict, and keeps its state once that is false."""
        (key, results), going = step(state), goes_on(state)
        masks = (lax.broadcast_in_dim(going, each.shape, range(going.ndim)) for each in results)
        return key, list(map(lax.select, masks, results, state[1]))

    return lax.while_loop(lambda state: goes_on(state).any(), step_some, (key, plain(carry)))[1]


def _cond(eqn: JaxprEqn, key: Any, operands: list[Any], *bodies: Body) -> Sequence[Any]:
    index, *operands = operands
    branches: list[Body] = [functools.partial(body, key, *operands) for body in bodies]
    if any(isinstance(operand, StandIn) for operand in operands):
        branches = _alike(branches)
    if (platforms := eqn.params.get("branches_platforms")) is None:
        return lax.switch(index, branches)
    pairs = zip(platforms, branches, strict=True)
    return lax.platform_dependent(**{p: branch for ps, branch in pairs for p in ps or ["default"]})


def _alike(branches: list[Body]) -> list[Body]:
    """A result stays a stand-in only if it is the same kind of one in every branch."""
    types = zip(*map(jax.eval_shape, branches), strict=True)
    agree = [all(jax.tree.flatten(e) == jax.tree.flatten(each[0]) for e in each) for each in types]

    def run(branch: Body) -> list[Any]:
        return [r if keeps else plain([r])[0] for r, keeps in zip(branch(), agree, strict=True)]

    return [functools.partial(run, branch) for branch in branches]


def _custom_jvp(eqn: JaxprEqn, key: Any, operands: list[Any], body: Body) -> Sequence[Any]:
    """The values are the new body's, and the derivative is the user's."""

    @jax.custom_jvp
    def call(key: Any, operands: list[Any]) -> list[Any]:
        return body(key, *operands)

    def jvp(primals: Any, tangents: Any) -> Any:
        results = call(*primals)
        moving = {i: t for i, t in enumerate(tangents[1]) if isinstance(t, Array)}
        original, points = _of_some(eqn, primals[1], moving)
        _, derivatives = jax.jvp(original, (points,), (moving,))
        return results, [
            jax.tree.map(_no_tangent, result) if isinstance(result, StandIn) else derivative
            for result, derivative in zip(results, derivatives, strict=True)
        ]

    call.defjvp(jvp, symbolic_zeros=True)
    return call(key, operands)


def _custom_vjp(eqn: JaxprEqn, key: Any, operands: list[Any], body: Body) -> Sequence[Any]:
    """Likewise."""

    @jax.custom_vjp
    def call(key: Any, operands: list[Any]) -> list[Any]:
        return body(key, *operands)

    def backward(operands: list[Any], gradients: list[Any]) -> Any:
        places = range(eqn.params["num_consts"], len(operands))
        moving = [i for i in places if _has_gradient(operands[i])]
        results, pullback = jax.vjp(*_of_some(eqn, operands, moving))
        pairs = zip(gradients, results, strict=True)
        [found] = pullback([jnp.zeros_like(r) if isinstance(g, StandIn) else g for g, r in pairs])
        return None, list(map(found.get, range(len(operands))))

    call.defvjp(lambda key, operands: (body(key, *operands), operands), backward)
    return call(key, operands)


def _has_gradient(operand: Any) -> bool:
    return not isinstance(operand, StandIn) and jnp.issubdtype(
        jnp.result_type(operand), jnp.inexact
    )


def _of_some(eqn: JaxprEqn, operands: list[Any], places: Iterable[int]) -> tuple[Body, Any]:
    """The original equation as a function of some operands, and those."""
    given = dict(enumerate(plain(operands)))
    return lambda own: _compat.bind(eqn, list((given | own).values())), {
        i: given[i] for i in places
    }


def _no_tangent(leaf: Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(leaf).to_tangent_aval())


# For each primitive: its rule, and the parameters that hold its bodies.
RULES: dict[str, tuple[Callable[..., Sequence[Any]], tuple[str, ...]]] = {
    "closed_call": (_call, ("call_jaxpr",)),
    "jit": (_jit, ("jaxpr",)),
    "remat2": (_checkpoint, ("jaxpr",)),
    "shard_map": (_shard_map, ("jaxpr",)),
    "scan": (_scan, ("jaxpr",)),
    "while": (_while, ("cond_jaxpr", "body_jaxpr")),
    "cond": (_cond, ("branches",)),
    "custom_jvp_call": (_custom_jvp, ("call_jaxpr",)),
    "custom_vjp_call": (_custom_vjp, ("call_jaxpr",)),
}


def bodies(eqn: JaxprEqn) -> list[Any]:
    """The jaxprs that an equation calls, or none if weights cannot be followed into them."""
    rule, names = RULES.get(eqn.primitive.name, (None, ()))
    # Beside a custom derivative the new body runs too, which would repeat its effects.
    if rule in (_custom_jvp, _custom_vjp) and _compat.has_effects(eqn):
        return []
    return jax.tree.leaves([eqn.params[name] for name in names])
