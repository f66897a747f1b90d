"""The three quantized products of a layer: its result, and its two gradients."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from jax_mxquant._arrays.quantization import fake_quantize
from jax_mxquant._backends import sharding
from jax_mxquant._products import hadamard
from jax_mxquant._products.recipes import Product, Quantizer, Recipe

OutSharding = NamedSharding | PartitionSpec | None


class Axes(NamedTuple):
    """The parts that an operand's axes play in a product."""

    batch: tuple[int, ...]
    kept: tuple[int, ...]
    summed: tuple[int, ...]

    @classmethod
    def of(cls, ndim: int, batch: tuple[int, ...], summed: tuple[int, ...]) -> "Axes":
        named = batch + summed
        if len(set(named)) != len(named) or not all(0 <= axis < ndim for axis in named):
            raise ValueError(
                f"dimension_numbers must name different axes from 0 to {ndim - 1} of an operand "
                f"of rank {ndim}; got contracting axes {summed} and batch axes {batch}"
            )
        return cls(batch, tuple(axis for axis in range(ndim) if axis not in named), summed)

    def transposed(self) -> "Axes":
        return Axes(self.batch, self.summed, self.kept)


_Operands = tuple[tuple[Array, Axes], tuple[Array, Axes]]


class Layer(NamedTuple):
    """All that is static in a call."""

    lhs: Axes
    rhs: Axes
    recipe: Recipe
    precision: lax.PrecisionLike
    dtype: np.dtype
    out_sharding: OutSharding


def apply(layer: Layer, lhs: Array, rhs: Array, key: Array | None) -> Array:
    # Inside shard_map, this is what sums the gradient of a weight that all shards share.
    if key is None:
        lhs, rhs = sharding.vary_alike(lhs, rhs)
    else:
        lhs, rhs, key = sharding.vary_alike(lhs, rhs, key)
    return _forward(layer, lhs, rhs, key)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _forward(layer: Layer, lhs: Array, rhs: Array, key: Array | None) -> Array:
    operands = (lhs, layer.lhs), (rhs, layer.rhs)
    return _product(layer, "forward", operands, key, layer.out_sharding).astype(layer.dtype)


def _forward_saving(
    layer: Layer, lhs: CustomVJPPrimal, rhs: CustomVJPPrimal, key: CustomVJPPrimal | None
) -> tuple[Array, dict[str, Any]]:
    primals = lhs.value, rhs.value, key and key.value
    # A product that nobody asked for must not run, since it might need a key. Before jax 0.12,
    # calls that share a trace also share one tree of residuals, so a shape has to tell.
    wanted = {"input_gradient": lhs.perturbed, "weight_gradient": rhs.perturbed}
    flags = {name: jnp.zeros((0, int(wanted[name]))) for name in wanted}
    return _forward(layer, *primals), {"primals": primals, **flags}


def _backward(
    layer: Layer, saved: dict[str, Any], gradient: Array | SymbolicZero
) -> tuple[Array | None, Array | None, None]:
    if isinstance(gradient, SymbolicZero):
        return None, None, None
    left, right = layer.lhs, layer.rhs
    first, second = len(left.batch), len(left.batch) + len(left.kept)
    out = Axes(*map(tuple, (range(first), range(first, second), range(second, gradient.ndim))))
    lhs_gradient = rhs_gradient = None
    lhs, rhs, key = saved["primals"]
    if saved["input_gradient"].shape[1]:
        operands = (gradient, out), (rhs, right.transposed())
        order = (*left.batch, *left.kept, *ordered(left.summed, by=right.summed))
        lhs_gradient = _gradient(layer, "input_gradient", operands, key, lhs, order)
    if saved["weight_gradient"].shape[1]:
        operands = (lhs, left.transposed()), (gradient, out.transposed())
        order = (*right.batch, *ordered(right.summed, by=left.summed), *right.kept)
        rhs_gradient = _gradient(layer, "weight_gradient", operands, key, rhs, order)
    return lhs_gradient, rhs_gradient, None


_forward.defvjp(_forward_saving, _backward, symbolic_zeros=True)


def ordered(axes: Sequence[int], by: Sequence[int]) -> list[int]:
    """The axes, sorted by their partners in `by`."""
    return [axis for _, axis in sorted(zip(by, axes, strict=True))]


def _gradient(
    layer: Layer,
    name: str,
    operands: _Operands,
    key: Array | None,
    primal: Array,
    order: Sequence[int],
) -> Array:
    """A product whose axes are `order` of the primal's, in the primal's type."""
    out_sharding = sharding.of_gradient(jax.typeof(primal), order, jax.typeof(operands[0][0]))
    result = _product(layer, name, operands, key, out_sharding)
    return result.transpose(ordered(range(len(order)), by=order)).astype(primal.dtype)


def _product(
    layer: Layer,
    name: str,
    operands: _Operands,
    key: Array | None,
    out_sharding: OutSharding,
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
    dimensions = (summed[0], summed[1]), (operands[0][1].batch, operands[1][1].batch)

    # The CPU lacks some 16-bit products before jax 0.12, and those that it has are slower.
    on_cpu = jax.default_backend() == "cpu"
    common = jnp.float32 if on_cpu else jnp.promote_types(arrays[0].dtype, arrays[1].dtype)
    lhs, rhs = (x.astype(common) for x in arrays)
    if getattr(out_sharding, "spec", PartitionSpec()).unreduced:
        # jax 0.11 labels an unreduced result with the last reduction before it, so that is a sum.
        lhs, rhs = lhs[None].sum(0), rhs[None].sum(0)
    result = lax.dot_general(
        lhs, rhs, dimensions, layer.precision, jnp.float32, out_sharding=out_sharding
    )
    if product.hadamard:  # With a constant of another type, an unreduced result is refused.
        for _ in range(hadamard.GAIN.bit_length() - 1):
            result += result
    return result


def _quantize(x: Array, axes: Axes, quantizer: Quantizer, key: Array | None, role: str) -> Array:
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
