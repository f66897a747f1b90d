"""The public products. Each only says which axes are multiplied with which."""

import operator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_mxquant._arrays import arguments
from jax_mxquant._arrays.arguments import Input
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._products import subscripts as notation
from jax_mxquant._products.recipes import Recipe
from jax_mxquant._products.request import Options, call, multiply
from jax_mxquant._spec.products import Axes

Operand: TypeAlias = Input | MXArray
OutSharding: TypeAlias = NamedSharding | PartitionSpec | None


def dot_general(
    lhs: Operand,
    rhs: Operand,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe | None = None,
    key: Array | None = None,
    out_sharding: OutSharding = None,
    backend: str | None = None,
) -> Array:
    """`jax.lax.dot_general` in MX formats, with quantized products for both gradients too.

    Each of the three products quantizes its operands from their high-precision values, along its
    own last contraction axis, and accumulates in float32.

    Args:
      lhs: the input. An `MXArray` is used as it is, stays packed, and gets no gradient.
      rhs: the weight, likewise.
      dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
      precision: passed on to the three products.
      preferred_element_type: the result's dtype. The default is the operands' common dtype.
      recipe: how each operand of each product is quantized. None is `MXFP8` for two arrays, and
        quantizes nothing if either is an `MXArray`.
      key: a fresh key for each call, if a product that runs rounds stochastically.
      out_sharding: the result's sharding on an explicit mesh, as in `jax.lax.dot_general`.
      backend: None for the fastest that applies, or "xla", "gpu" or "ascend".
    """
    options = Options(recipe, precision, preferred_element_type, out_sharding, backend)
    return call(_dot_general, _as_dimension_numbers(dimension_numbers), options, key, lhs, rhs)


def matmul(
    lhs: Operand,
    rhs: Operand,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    recipe: Recipe | None = None,
    key: Array | None = None,
    out_sharding: OutSharding = None,
    backend: str | None = None,
) -> Array:
    """`jax.numpy.matmul` in MX formats: leading axes broadcast. See `dot_general`."""
    options = Options(recipe, precision, preferred_element_type, out_sharding, backend)
    return call(_matmul, None, options, key, lhs, rhs)


def einsum(
    subscripts: str,
    lhs: Operand,
    rhs: Operand,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    recipe: Recipe | None = None,
    key: Array | None = None,
    out_sharding: OutSharding = None,
    backend: str | None = None,
) -> Array:
    """`jax.numpy.einsum` of two operands in MX formats. rhs is the weight. See `dot_general`."""
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string such as 'mk,kn->mn'; got {subscripts!r}")
    options = Options(recipe, precision, preferred_element_type, out_sharding, backend)
    return call(notation.einsum, subscripts, options, key, lhs, rhs)


def ragged_dot(
    lhs: Operand,
    rhs: Operand,
    group_sizes: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    recipe: Recipe | None = None,
    key: Array | None = None,
    out_sharding: OutSharding = None,
    backend: str | None = None,
) -> Array:
    """`jax.lax.ragged_dot` in MX formats, for mixtures of experts. See `dot_general`.

    Args:
      lhs: tokens `[M, K]`, sorted by group.
      rhs: one matrix for each group, `[G, K, N]`.
      group_sizes: how many tokens each group has, `[G]`. Rows past the last group give zeros.
    """
    sizes = group_sizes if isinstance(group_sizes, Array) else np.asarray(group_sizes)
    if getattr(sizes.dtype, "kind", None) not in ("i", "u"):
        raise TypeError(f"group_sizes must be an array of integers; got {sizes.dtype}")
    rows, *_ = (*np.shape(lhs), None)
    if not isinstance(sizes, jax.core.Tracer) and isinstance(rows, int):
        known = np.asarray(sizes).ravel().tolist()
        if min(known, default=0) < 0 or sum(known) > rows:
            raise ValueError(
                f"group_sizes must not be negative, and sum to at most the {rows} rows of lhs; "
                f"got {known}"
            )
    options = Options(recipe, precision, preferred_element_type, out_sharding, backend)
    return call(_ragged_dot, None, options, key, lhs, rhs, sizes)


# The room of MXArray lies below this one.
MXArray.__matmul__ = matmul  # type: ignore[method-assign]
MXArray.__rmatmul__ = lambda q, x: matmul(x, q)  # type: ignore[method-assign]


def _as_dimension_numbers(value: Any) -> lax.DotDimensionNumbers:
    try:
        (a, b), (c, d) = ([tuple(map(operator.index, axes)) for axes in pair] for pair in value)
    except (TypeError, ValueError):
        raise ValueError(
            "dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, "
            f"rhs_batch)), each a sequence of axes; got {value!r}"
        ) from None
    return (a, b), (c, d)


def _as_axes(ndim: int, batch: tuple[int, ...], summed: tuple[int, ...]) -> Axes:
    named = batch + summed
    if len(set(named)) != len(named) or not all(0 <= axis < ndim for axis in named):
        raise ValueError(
            f"dimension_numbers must name different axes from 0 to {ndim - 1} of an operand "
            f"of rank {ndim}; got contracting axes {summed} and batch axes {batch}"
        )
    return Axes.of(ndim, batch, summed)


def _dot_general(dimension_numbers: Any, options: Options, key: Any, lhs: Any, rhs: Any) -> Array:
    summed, batch = dimension_numbers
    lhs_axes, rhs_axes = map(_as_axes, (lhs.ndim, rhs.ndim), batch, summed)
    for left, right in (summed, batch):
        if [lhs.shape[axis] for axis in left] != [rhs.shape[axis] for axis in right]:
            raise ValueError(
                f"dimension_numbers must pair axes of equal length; got {dimension_numbers} for "
                f"shapes {lhs.shape} and {rhs.shape}"
            )
    return multiply((lhs_axes, rhs_axes), options, key, lhs, rhs)


def _matmul(_: None, options: Options, key: Any, lhs: Any, rhs: Any) -> Array:
    arguments.require_rank(lhs.ndim, 1, "lhs")
    arguments.require_rank(rhs.ndim, 1, "rhs")
    if lhs.shape[-1] != rhs.shape[-min(rhs.ndim, 2)]:
        raise ValueError(
            f"the last axis of lhs must be as long as the first of rhs's matrices; got shapes "
            f"{lhs.shape} and {rhs.shape}"
        )
    m, n = "m" * (lhs.ndim > 1), "n" * (rhs.ndim > 1)
    return notation.einsum(f"...{m}k,...k{n}->...{m}{n}", options, key, lhs, rhs)


def _ragged_dot(_: None, options: Options, key: Any, lhs: Any, rhs: Any, sizes: Any) -> Array:
    if (
        lhs.ndim != 2
        or rhs.ndim != 3
        or rhs.shape[:2] != (*sizes.shape, lhs.shape[1])
        or not sizes.size
    ):
        raise ValueError(
            "lhs, rhs and group_sizes must have the shapes [M, K], [G, K, N] and [G], with G above "
            f"0; got {lhs.shape}, {rhs.shape} and {sizes.shape}"
        )
    axes = Axes((), (0,), (1,)), Axes((), (2,), (1,))
    return multiply(axes, options, key, lhs, rhs, jnp.asarray(sizes).astype(jnp.int32))
