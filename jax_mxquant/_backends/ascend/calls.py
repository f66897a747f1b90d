"""The custom calls. Each has the name of its handler."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

TILES, AXIS, DUAL, MATMUL = TARGETS = (
    "jax_mxquant_aclnnDynamicBlockMxQuant",
    "jax_mxquant_aclnnDynamicMxQuant",
    "jax_mxquant_aclnnDynamicMxQuantWithDualAxis",
    "jax_mxquant_aclnnQuantMatmulV5",
)
# The workspace is sized before the operator says what it needs. The vendor's source asks for
# 16 MiB, and for up to 48 in a product that splits K. A result may be staged on top of that.
_WORKSPACE = 64 * 2**20


def call(target: str, results: Sequence[Any], *operands: Array, **attributes: Any) -> list[Array]:
    staged = sum(math.prod(result.shape) * result.dtype.itemsize for result in results)
    workspace = jax.ShapeDtypeStruct((_WORKSPACE + staged,), jnp.uint8)
    _, *outputs = jax.ffi.ffi_call(target, [workspace, *results])(*operands, **attributes)
    return outputs
