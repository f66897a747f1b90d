"""From the arguments that all products share to one call of the primitive."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_mxquant import _compat
from jax_mxquant._arrays import arguments, array
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._backends import sharding
from jax_mxquant._primitives.dot import dot
from jax_mxquant._products import recipes
from jax_mxquant._products.recipes import MXFP8, Recipe
from jax_mxquant._spec.products import LHS, RHS, SIDES, Axes, Dot, Ragged, replaced


class Options(NamedTuple):
    recipe: Recipe | None
    precision: lax.PrecisionLike
    dtype: Any
    out_sharding: Any
    backend: str | None


def call(
    front: Callable[..., Array], static: Any, options: Options, key: Any, *operands: Any
) -> Array:
    """Checks the arguments, and runs `front(static, options, key, lhs, rhs, ...)`."""
    lhs, rhs, *others = operands
    inputs = key, _as_operand(lhs, "lhs"), _as_operand(rhs, "rhs"), *others
    if key is not None:
        arguments.check_key(key, "stochastic")
    if isinstance(options.precision, list):
        options = options._replace(precision=tuple(options.precision))
    # Under a transformation there is no jit around it, which would hide a second derivative.
    is_traced = _is_traced(inputs[1]) or _is_traced(inputs[2])
    return _program(front, static, is_traced, *options)(*inputs)


@arguments.remembered
def _program(front: Any, static: Any, is_traced: bool, *given: Any) -> Callable[..., Array]:
    options = Options(*given)
    recipes.checked(options.recipe)
    if not isinstance(options.out_sharding, NamedSharding | PartitionSpec | None):
        raise TypeError(
            f"out_sharding must be a PartitionSpec or a NamedSharding; got {options.out_sharding!r}"
        )
    if options.dtype is not None:
        dtype = arguments.as_float_dtype(options.dtype, "preferred_element_type")
        options = options._replace(dtype=dtype)
    arguments.as_backend(options.backend)
    function = functools.partial(front, static, options)
    return function if is_traced else jax.jit(function)


def _is_traced(operand: Any) -> bool:
    return isinstance(operand.data if isinstance(operand, MXArray) else operand, jax.core.Tracer)


def _as_operand(value: Any, argument: str) -> Any:
    return value if isinstance(value, MXArray) else arguments.as_input(value, argument)


def result_dtype(options: Options, lhs: Any, rhs: Any) -> np.dtype:
    if options.dtype is not None:
        return options.dtype
    return np.dtype(lhs.dtype if lhs.dtype == rhs.dtype else jnp.float32)


def placement(options: Options, ndim: int, *operands: Any) -> NamedSharding | None:
    """`out_sharding`, with its mesh and an entry for each axis."""
    given = options.out_sharding
    if given is None:
        return None
    if isinstance(given, NamedSharding):
        mesh, spec = given.mesh.abstract_mesh, given.spec
    else:
        mesh, spec = jax.sharding.get_abstract_mesh(), given
        mesh = _compat.mesh_of(jax.tree.map(jax.typeof, operands)) if mesh.empty else mesh
    entries = _compat.spec_partitions(spec)
    names = {name for entry in entries for name in sharding.names(entry)}
    if len(entries) > ndim or not names <= set(mesh.explicit_axes):
        raise ValueError(
            f"out_sharding must cut at most {ndim} axes, over the explicit mesh axes "
            f"{mesh.explicit_axes}; got {given}"
        )
    return sharding.with_partitions(
        NamedSharding(mesh, spec), entries + [None] * (ndim - len(entries))
    )


def multiply(
    axes: tuple[Axes, Axes], options: Options, key: Any, lhs: Any, rhs: Any, sizes: Any = None
) -> Array:
    """The result has the batch axes, then the kept axes of lhs, then those of rhs."""
    dtype, pair = result_dtype(options, lhs, rhs), [lhs, rhs]
    ndim = len(axes[LHS].batch + axes[LHS].kept + axes[RHS].kept)
    placed, added, inputs, encodings = placement(options, ndim, lhs, rhs), [], [], []
    for side in SIDES:
        own, operand, encoding = axes[side], pair[side], None
        if isinstance(operand, MXArray):
            operand, own = untransposed(operand, own)
            operand, encoding = array.checked(operand)
        # A vector keeps an axis of length 1, and an outer product sums over one.
        for part in ("kept", "summed"):
            if not getattr(own, part):
                operand = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), operand)
                own = own.after_inserting(0)._replace(**{part: (0,)})
                added += [len(own.batch) + side * len(axes[LHS].kept)] * (part == "kept")
        axes = replaced(axes, side, own)
        inputs.append(operand)
        encodings.append(encoding)
    if placed is not None:
        entries = _compat.spec_partitions(placed.spec)
        for axis in added:
            entries.insert(axis, None)
        placed = sharding.with_partitions(placed, entries)
    stored = [encoding is not None for encoding in encodings]
    recipe = options.recipe or (Recipe() if any(stored) else MXFP8)
    step, gradients = recipes.steps(recipe, *stored)
    request = Dot(
        axes,
        dtype,
        (encodings[LHS], encodings[RHS]),
        step,
        gradients,
        ragged=None if sizes is None else Ragged.KEPT,
        precision=options.precision,
        out_sharding=placed,
    )
    if key is not None and not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    result = dot(request, options.backend, inputs[LHS], inputs[RHS], key, sizes)
    return lax.squeeze(result, added) if added else result


def untransposed(q: MXArray, axes: Axes) -> tuple[MXArray, Axes]:
    """For `q = p.transpose(...)`, p and its own axes, so that the transposition never runs."""
    source, order = array.transposed_from(q)
    own = Axes(*(tuple(order[axis] for axis in part) for part in axes))
    # The result has the kept axes in order, and the groups of a ragged product lead.
    moves_groups = 0 not in sum(axes, ()) and order[0] != 0
    return (q, axes) if moves_groups or sorted(own.kept) != list(own.kept) else (source, own)
