"""What all primitives share: operands and results as trees, their types, and their lowering.

A primitive's parameters are its `request`, the `backend` that was asked for, and the `tree` of
its operands.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_mxquant import _compat
from jax_mxquant._backends import choice, sharding
from jax_mxquant._spec.requests import Request

_PRIMITIVES: dict[str, Primitive] = {}


def bind(request: Request, backend: str | None, *operands: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    results = _PRIMITIVES[request.name].bind(
        *sharding.vary_alike(*leaves), request=request, backend=backend, tree=tree
    )
    return jax.tree.unflatten(jax.tree.structure(request.result_types(*operands)), results)


def _result_types(request: Request, *operands: Any) -> Any:
    """Results are sharded as the first operand is."""
    like = jax.tree.leaves(operands)[0]
    types = request.result_types(*operands)
    return jax.tree.map(lambda type: sharding.result_type(like, type.shape, type.dtype), types)


def _batch_leading(request: Request, backend: str | None, operands: Any, axes: Any) -> Any:
    """Blocked axes are negative and operands share their leading axes, so a batch is one more."""
    # A vmap of the identity moves mapped axes to the front, and broadcasts the other operands.
    return bind(request, backend, *jax.vmap(lambda *each: each, in_axes=axes)(*operands)), 0


def no_derivative(name: str, *_: Any, **__: Any) -> NoReturn:
    raise NoDerivativeError(
        f"{name} has no derivative, because stored MX codes cannot carry one. Use "
        "jax_mxquant.fake_quantize for the straight-through gradient, or pass the input "
        "through jax.lax.stop_gradient."
    )


class NoDerivativeError(TypeError):
    pass


def define(name: str, *, jvp: Callable[..., Any] | None = None) -> None:
    """Registers a primitive. Its `jvp` gets the request, the backend, primals and tangents."""

    def abstract_eval(*leaves: ShapedArray, request: Request, tree: Any, **_: Any) -> list[Any]:
        return jax.tree.leaves(_result_types(request, *tree.unflatten(leaves)))

    def lower(
        ctx: mlir.LoweringRuleContext, *leaves: Any, request: Request, backend: Any, tree: Any
    ) -> Any:
        types = tree.unflatten(ctx.avals_in)
        chosen = choice.choose(backend, request, types[0], _compat.target(ctx))
        run = partial(choice.run, chosen, request, _result_types(request, *types))
        return mlir.lower_fun(lambda *each: jax.tree.leaves(run(*tree.unflatten(each))))(
            ctx, *leaves
        )

    def batch(leaves: Any, axes: Any, *, request: Request, backend: Any, tree: Any) -> Any:
        results, axis = _batch_leading(request, backend, *map(tree.unflatten, (leaves, axes)))
        results = jax.tree.leaves(results)
        return results, [axis] * len(results)

    def differentiate(
        primals: Sequence[Any], tangents: Sequence[Any], *, request: Any, backend: Any, tree: Any
    ) -> Any:
        if jvp is None:
            no_derivative(name)
        result, tangent = jvp(request, backend, *map(tree.unflatten, (primals, tangents)))
        return [result], [tangent]

    _PRIMITIVES[name] = primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)
    _compat.define_eager_call(primitive)
    _compat.define_batching(primitive, batch)
    mlir.register_lowering(primitive, lower)
    ad.primitive_jvps[primitive] = differentiate
