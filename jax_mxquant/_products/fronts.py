"""`dot_general` and `matmul` in MX formats."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_mxquant._arrays import arguments
from jax_mxquant._arrays.arguments import Input
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.quantization import dequantize
from jax_mxquant._products import layers
from jax_mxquant._products.layers import Axes, Layer, OutSharding
from jax_mxquant._products.recipes import MXFP8, Recipe


def dot_general(
    lhs: Input | MXArray,
    rhs: Input | MXArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe = MXFP8,
    key: Array | None = None,
    out_sharding: OutSharding = None,
) -> Array:
    """`jax.lax.dot_general` in MX formats, with quantized products for both gradients too.

    Each of the three products quantizes its operands from their high-precision values, along its
    own last contraction axis, and accumulates in float32.

    Args:
      lhs: the input. An `MXArray` is used as it is, and gets no gradient.
      rhs: the weight, likewise.
      dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
      precision: passed on to the three products.
      preferred_element_type: the result's dtype. The default is the operands' common dtype.
      recipe: how each operand of each product is quantized.
      key: a fresh key for each call, if a product that runs rounds stochastically.
      out_sharding: the result's sharding on an explicit mesh, as in `jax.lax.dot_general`.
    """
    operands = _checked(lhs, rhs, recipe, key)
    pairs = _as_dimension_numbers(dimension_numbers)
    precision = tuple(precision) if isinstance(precision, list) else precision
    if preferred_element_type is not None:
        preferred_element_type = arguments.as_float_dtype(
            preferred_element_type, "preferred_element_type"
        )
    return _dot_general(
        *operands, key, recipe, pairs, precision, preferred_element_type, out_sharding
    )


def matmul(
    lhs: Input | MXArray, rhs: Input | MXArray, *, recipe: Recipe = MXFP8, key: Array | None = None
) -> Array:
    """`jax.numpy.matmul` in MX formats: leading axes broadcast. See `dot_general`."""
    return _matmul(*_checked(lhs, rhs, recipe, key), key, recipe)


def _checked(lhs: Any, rhs: Any, recipe: Recipe, key: Array | None) -> tuple[Any, Any]:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe, such as MXFP8 or MXFP4; got {recipe!r}")
    if key is not None:
        arguments.check_key(key, "stochastic")
    return (
        lhs if isinstance(lhs, MXArray) else arguments.as_input(lhs, "lhs"),
        rhs if isinstance(rhs, MXArray) else arguments.as_input(rhs, "rhs"),
    )


def _as_dimension_numbers(value: Any) -> lax.DotDimensionNumbers:
    try:
        (a, b), (c, d) = ([tuple(map(operator.index, axes)) for axes in pair] for pair in value)
    except (TypeError, ValueError):
        raise ValueError(
            "dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, "
            f"rhs_batch)), each a sequence of axes; got {value!r}"
        ) from None
    return (a, b), (c, d)


def _values(lhs: Any, rhs: Any, recipe: Recipe) -> tuple[Array, Array, Recipe]:
    """Dequantizes an operand that is in an MX format already, and takes it out of the recipe."""
    operands = {"lhs": lhs, "rhs": rhs}
    for side, gradient in (("lhs", "weight_gradient"), ("rhs", "input_gradient")):
        if isinstance(operands[side], MXArray):
            operands[side] = dequantize(lax.stop_gradient(operands[side]))
            names = "forward", gradient
            products = {name: replace(getattr(recipe, name), **{side: None}) for name in names}
            recipe = replace(recipe, **products)
    return operands["lhs"], operands["rhs"], recipe


@partial(jax.jit, static_argnums=range(3, 8), inline=True)
def _dot_general(
    lhs: Any,
    rhs: Any,
    key: Array | None,
    recipe: Recipe,
    dimension_numbers: Any,
    precision: lax.PrecisionLike,
    dtype: np.dtype | None,
    out_sharding: OutSharding,
) -> Array:
    lhs, rhs, recipe = _values(lhs, rhs, recipe)
    summed, batch = dimension_numbers
    lhs_axes, rhs_axes = map(Axes.of, (lhs.ndim, rhs.ndim), batch, summed)
    for left, right in (summed, batch):
        if [lhs.shape[axis] for axis in left] != [rhs.shape[axis] for axis in right]:
            raise ValueError(
                f"dimension_numbers must pair axes of equal length; got {dimension_numbers} for "
                f"shapes {lhs.shape} and {rhs.shape}"
            )
    if dtype is None:
        dtype = np.dtype(lhs.dtype if lhs.dtype == rhs.dtype else jnp.float32)
    layer = Layer(lhs_axes, rhs_axes, recipe, precision, dtype, out_sharding)
    return layers.apply(layer, lhs, rhs, key)


@partial(jax.jit, static_argnums=3, inline=True)
def _matmul(lhs: Any, rhs: Any, key: Array | None, recipe: Recipe) -> Array:
    lhs, rhs, recipe = _values(lhs, rhs, recipe)
    arguments.require_rank(lhs.ndim, 1, "lhs")
    arguments.require_rank(rhs.ndim, 1, "rhs")
    if lhs.shape[-1] != rhs.shape[-min(rhs.ndim, 2)]:
        raise ValueError(
            f"the last axis of lhs must be as long as the first of rhs's matrices; got shapes "
            f"{lhs.shape} and {rhs.shape}"
        )
    # Counted from the end, the leading axes that only one operand really has are free axes of it.
    leading = range(-len(jnp.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])) - 2, -2)
    left, right = ({i: x.shape[i] for i in leading if -i <= x.ndim} for x in (lhs, rhs))
    batch = [i for i in left if left[i] == right.get(i)]
    left_only = [i for i in left if i not in batch and right.get(i, 1) == 1]
    right_only = [i for i in right if i not in batch + left_only]
    rows, columns = [-2] * (lhs.ndim > 1), [-1] * (rhs.ndim > 1)
    lhs = lax.squeeze(lhs, [i for i in left if i in right_only])
    rhs = lax.squeeze(rhs, [i for i in right if i in left_only])
    summed = [lhs.ndim - 1], [max(rhs.ndim - 2, 0)]
    lhs_batch, rhs_batch = (
        [sorted(batch + own).index(i) for i in batch] for own in (left_only, right_only)
    )
    result = dot_general(lhs, rhs, (summed, (lhs_batch, rhs_batch)), recipe=recipe, key=key)
    places = batch + left_only + rows + right_only + columns
    return result.transpose(layers.ordered(range(result.ndim), by=places))
