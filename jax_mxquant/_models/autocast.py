"""`autocast`: any function, with its weights' products in MX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_mxquant import _compat
from jax_mxquant._arrays import arguments, array
from jax_mxquant._backends import sharding
from jax_mxquant._models import equations, following, tracing
from jax_mxquant._models.equations import shape_of
from jax_mxquant._models.following import Site
from jax_mxquant._models.interpreter import Program
from jax_mxquant._models.packed import Packed
from jax_mxquant._models.standins import plain
from jax_mxquant._primitives import rules
from jax_mxquant._products import fronts, recipes, request
from jax_mxquant._products.recipes import Recipe
from jax_mxquant._spec.formats import FLOAT_DTYPES
from jax_mxquant._spec.products import LHS, RHS, Dot, ordered, replaced
from jax_mxquant._spec.schemes import Shape


class SwitchedProduct(NamedTuple):
    path: str
    weight_shape: Shape
    input_shape: Shape
    is_stored: bool
    where: str


class Switched(Protocol):
    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def products(self, params: Any, /, *args: Any, **kwargs: Any) -> list[SwitchedProduct]: ...


def autocast(
    fun: Callable[..., Any],
    recipe: Recipe | None = None,
    *,
    select: Callable[[str], bool] | None = None,
    key: Array | None = None,
    backend: str | None = None,
) -> Switched:
    """`fun(params, *args, **kwargs)`, with each product of one weight and one other value in MX.

    A weight is a float leaf of `params` of rank 2 or more, or an `MXArray` in any argument, which
    `fun` sees as a plain array. The result's `products(params, ...)` lists what it switches.

    Args:
      fun: any function that JAX can trace.
      recipe: None is `MXFP8` for a float weight, and quantizes nothing beside an `MXArray`.
      select: which float leaves are weights, by paths such as "params/Dense_0/kernel".
      key: a fresh key for each step, if the recipe rounds stochastically.
      backend: that of the products.
    """
    tracing.check(fun, select)
    multiply = _Multiply(recipes.checked(recipe), arguments.as_backend(backend))
    if key is not None:
        arguments.check_key(key, "stochastic")
    is_stochastic = recipe is not None and recipes.is_stochastic(recipe)

    @functools.wraps(fun, updated=())
    def switched(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        traced = tracing.trace(fun, select, params, args, kwargs)
        found = following.follow(traced)
        reads_rows = any(traced.leaves[leaf].is_stored for leaf in found.looked_up)
        if not reads_rows and not any(use.site.is_switched for use in found.uses):
            ours = "Its products are MX products already." if found.uses else ""
            raise ValueError(
                f"autocast found nothing to switch in fun. {ours or traced.describe_weights()}"
                + found.describe_lost(traced.leaves)
            )
        found.warn_of_lost(traced.leaves, "autocast leaves some products of weights as they are:")
        inputs = [Packed.of(leaf.value) if leaf.is_stored else leaf.value for leaf in traced.leaves]
        program = Program(traced.jaxpr, found.plan, multiply)
        return traced.finish(plain(program(key if is_stochastic else None, *inputs)), found.origins)

    def products(params: Any, /, *args: Any, **kwargs: Any) -> list[SwitchedProduct]:
        traced = tracing.trace(fun, select, params, args, kwargs)
        return [
            SwitchedProduct(
                traced.leaves[leaf].path,
                shape_of(eqn.invars[site.side]),
                shape_of(eqn.invars[1 - site.side]),
                site.is_stored,
                equations.describe(eqn),
            )
            for weight, site, eqn in following.follow(traced).uses
            if site.is_switched
            for leaf in sorted(weight.leaves)
        ]

    switched.products = products  # type: ignore[attr-defined]
    return cast(Switched, switched)


@dataclasses.dataclass(frozen=True)
class _Multiply:
    recipe: Recipe | None
    backend: str | None

    def __call__(self, eqn: JaxprEqn, site: Site, operands: list[Any], key: Array | None) -> Array:
        weight = operands[site.side]
        weight = weight.array() if isinstance(weight, Packed) else weight
        x, *others = plain([operands[1 - site.side], *operands[2:]])
        if site.multiplication.is_ours:
            return _ours(eqn, site, replaced((x, x), site.side, weight), others)
        result: Any = eqn.outvars[0].aval
        x = x if x.dtype in FLOAT_DTYPES else x.astype(result.dtype)  # such as one-hot integers
        recipe = self.recipe if site.is_alone else None
        options: dict[str, Any] = {
            "precision": eqn.params["precision"],
            "preferred_element_type": result.dtype,
            "recipe": recipes.for_a_stored_weight(recipe) if site.is_stored else recipe,
            "key": None if key is None else _for_this_shard(key, result),
            "out_sharding": result.sharding if result.sharding.mesh.explicit_axes else None,
            "backend": self.backend,
        }
        if not site.multiplication.is_ragged:
            return _dot_general(site, x, weight, **options)
        is_transposed = site.multiplication.axes[RHS].summed != (1,)
        return fronts.ragged_dot(x, weight.mT if is_transposed else weight, *others, **options)


def _dot_general(site: Site, x: Array, weight: Any, *, out_sharding: Any, **options: Any) -> Array:
    own, theirs = (site.multiplication.axes[side] for side in (1 - site.side, site.side))
    # Blocks run along the last pair. `jnp.einsum` orders the pairs by their letters.
    summed = sorted(own.summed), ordered(theirs.summed, by=own.summed)
    first, second = len(own.batch), len(own.batch) + len(theirs.kept)
    order = [*range(second + len(own.kept))]  # the axes of the original result, as ours has them
    if site.side == LHS:
        order = order[:first] + order[second:] + order[first:second]
        if isinstance(options["precision"], tuple):
            options["precision"] = options["precision"][::-1]
    if out_sharding is not None:
        entries = _compat.spec_partitions(out_sharding.spec)
        out_sharding = sharding.with_partitions(out_sharding, [entries[axis] for axis in order])
    numbers = summed, (own.batch, theirs.batch)
    result = fronts.dot_general(x, weight, numbers, out_sharding=out_sharding, **options)
    return lax.transpose(result, ordered(range(len(order)), by=order))


def _ours(eqn: JaxprEqn, site: Site, pair: tuple[Any, Any], others: list[Array]) -> Array:
    """It keeps its recipe, but a stored weight is read as it is."""
    dot: Dot = eqn.params["request"]
    side, weight = site.side, pair[site.side]
    if site.is_stored:
        gradients = replaced(dot.gradients, 1 - side, dot.gradients[1 - side].without(side))
        dot = dot.replace(step=dot.step.without(side), gradients=gradients)
    if tracing.is_stored(weight):
        weight, axes = request.untransposed(weight, dot.axes[side])
        weight, encoding = array.checked(weight)
        encodings = replaced(dot.encodings, side, encoding)
        dot = dot.replace(axes=replaced(dot.axes, side, axes), encodings=encodings)
    operands = eqn.params["tree"].unflatten([*replaced(pair, side, weight), *others])
    return rules.bind(dot, eqn.params["backend"], *operands)


def _for_this_shard(key: Array, result: Any) -> Array:
    """Inside `shard_map`, shards that compute the same product must also draw the same noise."""
    for name in jax.sharding.get_abstract_mesh().manual_axes:
        index = lax.axis_index(name)
        is_tracked = name in _compat.varying_axes(jax.typeof(index))
        if name in _compat.varying_axes(result) or not is_tracked:
            key = jax.random.fold_in(key, index)
    return key
