"""Matrix products whose operands are quantized, forward and backward."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_mxquant import arguments, hadamard, sharding
from jax_mxquant.arguments import Input
from jax_mxquant.array import MXArray
from jax_mxquant.quantization import dequantize, fake_quantize
from jax_mxquant.recipes import MXFP8, Product, Quantizer, Recipe


def dot_general(
    lhs: Input | MXArray,
    rhs: Input | MXArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe = MXFP8,
    key: Array | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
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
    if key is not None:
        arguments.check_key(key, "stochastic")
    stored = isinstance(lhs, MXArray), isinstance(rhs, MXArray)
    lhs, rhs = _as_operand(lhs, "lhs"), _as_operand(rhs, "rhs")
    if preferred_element_type is None:
        preferred_element_type = jnp.promote_types(lhs.dtype, rhs.dtype)
    dtype = arguments.as_float_dtype(preferred_element_type, "preferred_element_type")
    summed, batch = ([tuple(map(int, axes)) for axes in pair] for pair in dimension_numbers)
    lhs_axes, rhs_axes = map(_Axes.of, (lhs.ndim, rhs.ndim), batch, summed)
    for left, right in (summed, batch):
        if [lhs.shape[axis] for axis in left] != [rhs.shape[axis] for axis in right]:
            raise ValueError(
                f"dimension_numbers must pair axes of equal length; got {dimension_numbers} for "
                f"shapes {lhs.shape} and {rhs.shape}"
            )
    layer = _Layer(lhs_axes, rhs_axes, _sparing(recipe, *stored), precision, dtype, out_sharding)
    return _apply(layer, lhs, rhs, key)


def matmul(
    lhs: Input | MXArray, rhs: Input | MXArray, *, recipe: Recipe = MXFP8, key: Array | None = None
) -> Array:
    """`jax.numpy.matmul` in MX formats: leading axes broadcast. See `dot_general`."""
    recipe = _sparing(recipe, isinstance(lhs, MXArray), isinstance(rhs, MXArray))
    lhs, rhs = _as_operand(lhs, "lhs"), _as_operand(rhs, "rhs")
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
    return result.transpose(
        _ordered(range(result.ndim), by=batch + left_only + rows + right_only + columns)
    )


class _Axes(NamedTuple):
    """The parts that an operand's axes play in a product."""

    batch: tuple[int, ...]
    kept: tuple[int, ...]
    summed: tuple[int, ...]

    @classmethod
    def of(cls, ndim: int, batch: tuple[int, ...], summed: tuple[int, ...]) -> "_Axes":
        named = batch + summed
        if len(set(named)) != len(named) or not all(0 <= axis < ndim for axis in named):
            raise ValueError(
                f"dimension_numbers must name different axes from 0 to {ndim - 1} of an operand "
                f"of rank {ndim}; got contracting axes {summed} and batch axes {batch}"
            )
        return cls(batch, tuple(axis for axis in range(ndim) if axis not in named), summed)

    def transposed(self) -> "_Axes":
        return _Axes(self.batch, self.summed, self.kept)


_Operands = tuple[tuple[Array, _Axes], tuple[Array, _Axes]]


class _Layer(NamedTuple):
    """All that is static in a call."""

    lhs: _Axes
    rhs: _Axes
    recipe: Recipe
    precision: lax.PrecisionLike
    dtype: np.dtype
    out_sharding: NamedSharding | PartitionSpec | None


def _as_operand(x: Input | MXArray, argument: str) -> Array:
    if isinstance(x, MXArray):
        return dequantize(lax.stop_gradient(x))
    return arguments.as_input(x, argument)


def _sparing(recipe: Recipe, lhs: bool, rhs: bool) -> Recipe:
    """The recipe without the quantizers of the operands that are in an MX format already."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe, such as MXFP8 or MXFP4; got {recipe!r}")
    for spared, side, gradient in ((lhs, "lhs", "weight_gradient"), (rhs, "rhs", "input_gradient")):
        if spared:
            names = "forward", gradient
            products = {name: replace(getattr(recipe, name), **{side: None}) for name in names}
            recipe = replace(recipe, **products)
    return recipe


@partial(jax.jit, static_argnums=0, inline=True)
def _apply(layer: _Layer, lhs: Array, rhs: Array, key: Array | None) -> Array:
    # Inside shard_map, this is what sums the gradient of a weight that all shards share.
    if key is None:
        lhs, rhs = sharding.vary_alike(lhs, rhs)
    else:
        lhs, rhs, key = sharding.vary_alike(lhs, rhs, key)
    return _forward(layer, lhs, rhs, key)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _forward(layer: _Layer, lhs: Array, rhs: Array, key: Array | None) -> Array:
    operands = (lhs, layer.lhs), (rhs, layer.rhs)
    return _product(layer, "forward", operands, key, layer.out_sharding).astype(layer.dtype)


def _forward_saving(
    layer: _Layer, lhs: CustomVJPPrimal, rhs: CustomVJPPrimal, key: CustomVJPPrimal | None
) -> tuple[Array, dict[str, Any]]:
    primals = lhs.value, rhs.value, key and key.value
    # A product that nobody asked for must not run, since it might need a key.
    wanted = {"input_gradient": lhs.perturbed, "weight_gradient": rhs.perturbed}
    return _forward(layer, *primals), {name: primals for name in wanted if wanted[name]}


def _backward(
    layer: _Layer, saved: dict[str, Any], gradient: Array | SymbolicZero
) -> tuple[Array | None, Array | None, None]:
    if isinstance(gradient, SymbolicZero):
        return None, None, None
    left, right = layer.lhs, layer.rhs
    first, second = len(left.batch), len(left.batch) + len(left.kept)
    out = _Axes(*map(tuple, (range(first), range(first, second), range(second, gradient.ndim))))
    lhs_gradient = rhs_gradient = None
    if "input_gradient" in saved:
        lhs, rhs, key = saved["input_gradient"]
        operands = (gradient, out), (rhs, right.transposed())
        order = (*left.batch, *left.kept, *_ordered(left.summed, by=right.summed))
        lhs_gradient = _gradient(layer, "input_gradient", operands, key, lhs, order)
    if "weight_gradient" in saved:
        lhs, rhs, key = saved["weight_gradient"]
        operands = (lhs, left.transposed()), (gradient, out.transposed())
        order = (*right.batch, *_ordered(right.summed, by=left.summed), *right.kept)
        rhs_gradient = _gradient(layer, "weight_gradient", operands, key, rhs, order)
    return lhs_gradient, rhs_gradient, None


_forward.defvjp(_forward_saving, _backward, symbolic_zeros=True)


def _ordered(axes: Sequence[int], by: Sequence[int]) -> list[int]:
    return [axis for _, axis in sorted(zip(by, axes, strict=True))]


def _gradient(
    layer: _Layer,
    name: str,
    operands: _Operands,
    key: Array | None,
    primal: Array,
    order: Sequence[int],
) -> Array:
    """A product whose axes are `order` of the primal's, in the primal's type."""
    like, out_sharding = jax.typeof(primal).sharding, None
    mesh = jax.typeof(operands[0][0]).sharding.mesh
    if mesh.explicit_axes:
        out_sharding = NamedSharding(mesh, PartitionSpec(*(like.spec[axis] for axis in order)))
    result = _product(layer, name, operands, key, out_sharding)
    return result.transpose(_ordered(range(len(order)), by=order)).astype(primal.dtype)


def _product(
    layer: _Layer,
    name: str,
    operands: _Operands,
    key: Array | None,
    out_sharding: NamedSharding | PartitionSpec | None,
) -> Array:
    """One of the recipe's three products, in float32."""
    product: Product = getattr(layer.recipe, name)
    arrays, summed = [], []
    for side, quantizer, (x, axes) in zip(
        ("lhs", "rhs"), (product.lhs, product.rhs), operands, strict=True
    ):
        if not axes.summed:  # An outer product sums over an axis of length 1.
            x, axes = x[..., None], axes._replace(summed=(x.ndim,))
        dtype = x.dtype
        if product.hadamard:
            x = hadamard.rotate(x, axes.summed[-1] - x.ndim)
        if quantizer is not None:
            x = _quantize(x, axes, quantizer, key, f"{name}.{side}")
            if dtype == jnp.bfloat16:  # It holds MX values exactly, and its product is faster.
                x = x.astype(dtype)
        arrays.append(x)
        summed.append(axes.summed)
    common = jnp.promote_types(arrays[0].dtype, arrays[1].dtype)
    lhs, rhs = (x.astype(common) for x in arrays)
    dimensions = (summed[0], summed[1]), (operands[0][1].batch, operands[1][1].batch)
    return lax.dot_general(
        lhs, rhs, dimensions, layer.precision, jnp.float32, out_sharding=out_sharding
    )


def _quantize(x: Array, axes: _Axes, quantizer: Quantizer, key: Array | None, role: str) -> Array:
    if quantizer.round_mode != "stochastic":
        key = None
    elif key is None:
        raise ValueError(
            f"recipe.{role} rounds stochastically, so it needs a key from jax.random.key, a fresh "
            "one at each step; got key=None"
        )
    else:
        key = jax.random.fold_in(key, zlib.crc32(role.encode()))
    return fake_quantize(
        x,
        quantizer.format,
        axis=axes.summed[-1:] + (axes.kept[-1:] if quantizer.tiles else ()),
        block_size=quantizer.block_size,
        scale_rule=quantizer.scale_rule,
        round_mode=quantizer.round_mode,
        key=key,
    )
