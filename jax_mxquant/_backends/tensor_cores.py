"""Products on NVIDIA's tensor cores, through XLA's own `scaled_dot`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant import _compat
from jax_mxquant._backends import matrices
from jax_mxquant._backends.matrices import Side
from jax_mxquant._compat import Target
from jax_mxquant._numerics import axes, scales
from jax_mxquant._spec.formats import E2M1, E4M3FN, E5M2, NVFP4
from jax_mxquant._spec.products import LHS, RHS, SIDES, Dot

_HOPPER, _BLACKWELL = 9, 10
_ELEMENTS = {
    E4M3FN.name: jnp.float8_e4m3fn,
    E5M2.name: jnp.float8_e5m2,
    E2M1.name: jnp.float4_e2m1fn,
    NVFP4.name: jnp.float4_e2m1fn,
}


@dataclasses.dataclass(frozen=True)
class TensorCores:
    automatic: bool = True  # No kernel of ours runs here.
    is_custom_call: bool = False
    takes_pairs: bool = False

    def refusal(self, request: Dot, sides: tuple[Side, Side], target: Target) -> str | None:
        # With no GPU at hand, it is taken to be the least that we serve.
        if not _compat.has_scaled_dot_on_gpu() or (target.capability or _HOPPER) < _HOPPER:
            return "it needs jax 0.12, and Hopper or newer"
        for side in sides:
            if side.format and (
                side.format.name not in _ELEMENTS or side.block_size != side.format.block_size
            ):
                return "it takes MXFP8, MXFP4 and NVFP4 in their own blocks"
        if _is_block_scaled(sides, target):
            return _block_scaled_refusal(request, sides)
        return _unpacking_refusal(request, sides)

    def multiply(self, request: Dot, target: Target, lhs: Any, rhs: Any) -> Array:
        pair = lhs, rhs
        sides = [Side.of(request, side, pair[side]) for side in SIDES]
        size = next(side.block_size for side in sides if side.block_size)
        (x, x_scale), (y, y_scale) = (
            _operands(*each, size) for each in zip(sides, pair, strict=True)
        )
        product = lax.scaled_dot(
            x,
            y,
            lhs_scale=x_scale,
            rhs_scale=y_scale,
            dimension_numbers=request.folded().dimension_numbers,
            preferred_element_type=jnp.float32,
        )
        for number, side in enumerate(sides):
            if side.format and (
                side.format.has_tensor_scale or not _is_block_scaled(sides, target)
            ):
                product *= jnp.expand_dims(_line_factors(side, pair[number]), -1 - number)
        return matrices.result(request, sides, product)


def _is_block_scaled(sides: Sequence[Side], target: Target) -> bool:
    return all(side.format for side in sides) and (target.capability or _HOPPER) >= _BLACKWELL


def _block_scaled_refusal(request: Dot, sides: tuple[Side, Side]) -> str | None:
    if sides[LHS].block_size != sides[RHS].block_size:
        return "it takes NVFP4 only with NVFP4"
    for number, side in enumerate(sides):
        rounding = request.step.roundings[number]
        # All tokens share one tensor scale, but each matrix of a weight has its own.
        has_one = not rounding.is_weight if rounding else request.saved and number == LHS
        if side.format and side.format.has_tensor_scale and side.depth != side.run and not has_one:
            return "tensor scales may differ along the summed axes"
    return None


def _unpacking_refusal(request: Dot, sides: tuple[Side, Side]) -> str | None:
    """Tiles are unpacked to bfloat16 in registers. That pays only if it keeps a weight packed."""
    if not any(request.encodings) or request.saved or request.step.rotation > 1:
        return "no stored weight would stay packed"
    for side in sides:
        if side.format is None and side.dtype != jnp.bfloat16:
            return "it would round an operand to bfloat16"
        if side.format and (side.format.has_tensor_scale or side.dtype == jnp.float16):
            return "it would not round the values as `dequantize` does"
    for side, other in (sides, sides[::-1]):
        is_copied = side.run % 32 != 0 or (
            side.format and side.format.packed and not side.is_summed_last
        )
        if side.format and is_copied and other.width == 1:
            return "it would copy the weight for one token"
    return None


def _operands(side: Side, operand: Any, size: int) -> tuple[Array, Array]:
    """Typed elements and scales. `scaled_dot` would read a ragged axis as shorter blocks.

    They come through a barrier, since XLA fails to compile some of what it would fuse into it.
    """
    if side.format is None:
        x = lax.optimization_barrier(side.folded(operand, pads=True, multiple=size))
        blocks = side.folded(axes.first(operand, -(-side.run // size), side.blocked_axis))
        return x, jnp.ones(blocks.shape, jnp.bfloat16)  # XLA fuses no other scale for bfloat16.
    data, element = (
        side.folded(operand.data.view(jnp.uint8), pads=True),
        _ELEMENTS[side.format.name],
    )
    scale = side.scales(operand).view(side.format.scale.dtype)
    if not side.format.packed:
        return lax.optimization_barrier((data.view(element), scale))
    data, scale = lax.optimization_barrier((data, scale))
    return axes.merge(lax.bitcast_convert_type(data, element), -1), scale


def _line_factors(side: Side, operand: Any) -> Array:
    """What each row or column still has to be multiplied by: its tensor scale, or 1 or NaN."""
    assert side.format
    axis = -1 if side.is_summed_last else -2
    if side.format.has_tensor_scale:
        kept = [1 if each in side.axes.summed else n for each, n in enumerate(side.shape)]
        first = lax.slice(
            operand.tensor_scale, [0] * len(kept), list(map(min, kept, operand.tensor_scale.shape))
        )
        return side.folded(jnp.broadcast_to(first, kept)).squeeze(axis)
    # Unpacked in registers, the scale NaN is read as infinity.
    return jnp.where(
        scales.of(side.format).is_nan(side.scales(operand)).any(axis), jnp.nan, jnp.float32(1)
    )
