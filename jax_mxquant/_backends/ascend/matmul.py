"""`aclnnQuantMatmulV5`: the product of two matrices in MX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant._backends import matrices
from jax_mxquant._backends.ascend import calls
from jax_mxquant._backends.matrices import Side
from jax_mxquant._compat import Target
from jax_mxquant._numerics import packing
from jax_mxquant._spec.formats import ACLNN_NUMBERS, E2M1, E4M3FN, E5M2, as_format
from jax_mxquant._spec.products import SIDES, Dot
from jax_mxquant._spec.requests import Paired
from jax_mxquant._spec.schemes import Blocks

_BLOCK = 32
_FP8 = {E4M3FN.name, E5M2.name}


@dataclasses.dataclass(frozen=True)
class QuantMatmul:
    automatic: bool = True
    is_custom_call: bool = True
    takes_pairs: bool = True

    def refusal(self, request: Dot, sides: tuple[Side, Side], target: Target) -> str | None:
        left, right = sides
        if left.format is None or right.format is None:
            return "the device multiplies only operands that are both in MX"
        if left.axes.batch:
            return "the device takes no batch axis"
        if {left.block_size, right.block_size} != {_BLOCK}:
            return f"the device multiplies only blocks of {_BLOCK}"
        names = left.format.name, right.format.name
        if names == (E2M1.name, E2M1.name):
            return None if left.depth > 2 else "the device sums FP4 only over more than 2 elements"
        if names == (E4M3FN.name, E2M1.name):
            is_taken = left.is_summed_last and right.is_summed_last and left.depth % 8 == 0
            # A rotation's gain and a sum over devices need float32.
            is_final = request.gain == request.step.rotation == target.devices == 1
            if is_taken and is_final and request.dtype != np.float32:
                return None
            return (
                "the device takes e4m3fn with e2m1 only as [M, K] and [N, K], with K a multiple "
                "of 8, to a final 16-bit result"
            )
        return None if set(names) <= _FP8 else f"the device takes no {names[0]} with {names[1]}"

    def multiply(self, request: Dot, target: Target, lhs: Any, rhs: Any) -> Array:
        sides = [Side.of(request, side, (lhs, rhs)[side]) for side in SIDES]
        left, right = sides
        dtype = request.dtype if request.gain == 1 else np.dtype(np.float32)
        types = [np.int64(ACLNN_NUMBERS[as_format(str(side.format))]) for side in sides]
        [result] = calls.call(
            calls.MATMUL,
            [jax.ShapeDtypeStruct((left.width, right.width), dtype)],
            *_operands(left, lhs),
            *_operands(right, rhs),
            x1_type=types[0],
            x2_type=types[1],
            transpose_x1=np.bool_(not left.is_summed_last),
            transpose_x2=np.bool_(right.is_summed_last),
        )
        return matrices.result(request, sides, result)


def _operands(side: Side, operand: Any) -> tuple[Array, Array]:
    """The elements and the paired scales, as bytes. The device takes a short last block."""
    axis = -1 if side.is_summed_last else -2
    scale = operand.scales.get(side.blocked_axis) if isinstance(operand, Paired) else None
    data = side.folded(operand.data.view(jnp.uint8), pads=side.has_gaps)
    if scale is not None and (len(side.axes.summed) == 1 or side.run % (2 * _BLOCK) == 0):
        pairs = (side.width, -1, 2) if side.is_summed_last else (-1, side.width, 2)
        return data, scale.view(jnp.uint8).reshape(pairs)
    scale = side.scales(operand)
    return data, packing.to_paired(scale, Blocks((axis,), _BLOCK), scale.shape, axis).view(
        jnp.uint8
    )
