"""What all primitives share: operands and results as trees, their types, and their lowering.

A primitive's parameters are its `request`, the `backend` that was asked for, and the `tree` of
its operands.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_mxquant import _compat
from jax_mxquant._backends import choice, sharding
from jax_mxquant._compat import Target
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
        "through jax.lax.stop_gradient. A product's backward pass keeps such codes too: to "
        "differentiate a gradient, leave no jit, scan or checkpoint between the outer derivative "
        "and the product, or use a recipe that quantizes the forward product alone."
    )


class NoDerivativeError(TypeError):
    pass


def _whole(
    request: Request, backend: str | None, chosen: str, target: Target, *operands: Any
) -> Any:
    return request, operands


def define(
    name: str,
    *,
    result_types: Callable[..., Any] = _result_types,
    decompose: Callable[..., Any] = _whole,
    batch: Callable[..., Any] = _batch_leading,
    jvp: Callable[..., Any] | None = None,
    transpose: Callable[..., Any] | None = None,
) -> Primitive:
    """Registers a primitive. Each rule gets the request, and operands as trees.

    Once a backend is chosen, `decompose` may do part of the work with other primitives. It returns
    the request that is left, and its operands.
    """

    def abstract_eval(*leaves: ShapedArray, request: Request, tree: Any, **_: Any) -> list[Any]:
        return jax.tree.leaves(result_types(request, *tree.unflatten(leaves)))

    def trace(target: Target, *leaves: Any, request: Request, backend: Any, tree: Any) -> Any:
        types = tree.unflatten(map(jax.typeof, leaves))
        chosen = choice.choose(backend, request, types, target)
        rest, operands = decompose(request, backend, chosen, target, *tree.unflatten(leaves))
        results = result_types(request, *types)
        return jax.tree.leaves(choice.run(chosen, rest, target, results, *operands))

    def lower(ctx: mlir.LoweringRuleContext, *leaves: Any, **params: Any) -> Any:
        return mlir.lower_fun(partial(trace, _compat.target(ctx), **params))(ctx, *leaves)

    def batch_leaves(leaves: Any, axes: Any, *, request: Request, backend: Any, tree: Any) -> Any:
        results, axis = batch(request, backend, tree.unflatten(leaves), tree.unflatten(axes))
        results = jax.tree.leaves(results)
        return results, [axis] * len(results)

    def jvp_leaves(primals: Any, tangents: Any, *, request: Any, backend: Any, tree: Any) -> Any:
        if jvp is None:
            no_derivative(name)
        result, tangent = jvp(request, backend, tree.unflatten(primals), tree.unflatten(tangents))
        return [result], [tangent]

    def transpose_leaves(results: Any, *leaves: Any, request: Any, backend: Any, tree: Any) -> Any:
        assert transpose
        gradient = transpose(request, backend, *results, *tree.unflatten(leaves))
        return [gradient if ad.is_undefined_primal(leaf) else None for leaf in leaves]

    _PRIMITIVES[name] = primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)
    _compat.define_eager_call(primitive)
    _compat.expand_if_unreduced(primitive, abstract_eval, partial(trace, Target(("any",))))
    _compat.define_batching(primitive, batch_leaves)
    mlir.register_lowering(primitive, lower)
    ad.primitive_jvps[primitive] = jvp_leaves
    if transpose:
        ad.primitive_transposes[primitive] = transpose_leaves
    return primitive
