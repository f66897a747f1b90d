"""The fixed 32-point Hadamard rotation of `Product(hadamard=True)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant._backends import sharding
from jax_mxquant._numerics import axes

SIZE = 32
# Bit i flips the sign of input i. Without flips, a constant block would become one outlier.
_FLIPS = 0x6A09E667
_SIGNS = 1 - 2 * (_FLIPS >> np.arange(SIZE) & 1)
_SYLVESTER = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5)
MATRIX = (_SIGNS[:, None] * _SYLVESTER).astype(np.float32)
# A rotation can grow a number by sqrt(SIZE). It is shrunk by the next power of two, which changes
# no element, so that it stays finite. The product of two rotated operands needs the gain back.
_HEADROOM = 8
GAIN = _HEADROOM**2


def rotate(x: Array, axis: int) -> Array:
    """x in float32, padded with zeros to whole groups along a negative axis, rotated and shrunk."""

    def compute(x: Array) -> Array:
        groups = axes.split(axes.pad_to_multiple(x, SIZE, axis), axis, SIZE)
        # Powers of two are exact in any dtype, so the norm is applied afterwards.
        sums = jnp.matmul(
            jnp.moveaxis(groups, axis, -1),
            (MATRIX / SIZE).astype(x.dtype),
            precision="highest",
            preferred_element_type=jnp.float32,
        )
        return axes.merge(jnp.moveaxis(sums * (SIZE**0.5 / _HEADROOM), -1, axis), axis)

    shape = list(x.shape)
    shape[axis] += -shape[axis] % SIZE
    result = sharding.result_type(jax.typeof(x), tuple(shape), jnp.float32)
    return sharding.automatically(compute, result, x)
