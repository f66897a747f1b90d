"""The fixed, signed Hadamard rotation of `Product(hadamard=True)`."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant._numerics import axes

# Bit i flips the sign of input i. Without flips, a constant block would become one outlier.
_FLIPS = 0x6A09E667


def _matrix(size: int) -> np.ndarray:
    sylvester = np.ones((1, 1), np.float32)
    while len(sylvester) < size:
        sylvester = np.block([[sylvester, sylvester], [sylvester, -sylvester]])
    return np.where(_FLIPS >> np.arange(size)[:, None] & 1, -sylvester, sylvester)


def gain(size: int) -> int:
    """What the product of two rotated operands has to be multiplied by.

    A rotation can grow a number by sqrt(size). So that it stays finite, it is shrunk by the next
    power of two, which changes no element.
    """
    return 4 ** math.ceil(math.log2(size) / 2)


def rotate(x: Array, axis: int, size: int) -> Array:
    """x in float32, padded with zeros to whole groups along a negative axis, rotated and shrunk."""
    groups = axes.split(axes.pad_to_multiple(x, size, axis), axis, size)
    # Powers of two are exact in any dtype, so the norm is applied afterwards.
    sums = jnp.matmul(
        jnp.moveaxis(groups, axis, -1),
        (_matrix(size) / size).astype(x.dtype),
        precision="highest",
        preferred_element_type=jnp.float32,
    )
    return axes.merge(jnp.moveaxis(sums * math.sqrt(size / gain(size)), -1, axis), axis)
