"""Numbers as the int32 bits of a float32.

XLA's CPU backend flushes subnormals and can lose NaN in a float maximum. Bits do neither, and
those of magnitudes sort as the numbers do.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

MANTISSA_BITS = 23
BIAS = 127
BINADE = 1 << MANTISSA_BITS  # adding this to the bits doubles the number
INFINITY = 255 * BINADE  # also the mask of the exponent
MAGNITUDE = 2**31 - 1


def as_float(bits: Array | int) -> Any:
    if isinstance(bits, int):
        return float(np.int32(bits).view(np.float32))
    return lax.bitcast_convert_type(bits, jnp.float32)


def as_bits(number: Array) -> Array:
    return lax.bitcast_convert_type(number, jnp.int32)


def with_sign(magnitude: Array, source: Array) -> Array:
    """A float32 magnitude with the sign of the bits `source`."""
    return as_float(as_bits(magnitude) | source & ~MAGNITUDE)


def unsigned(dtype: DTypeLike) -> np.dtype:
    return np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")


def constant(number: float, dtype: DTypeLike = np.float32) -> int:
    """The bits of a positive number."""
    return int(np.array(number, dtype).view(unsigned(dtype)))


def power_of_two(exponent: Array, least: int | None = None) -> Array:
    """2^exponent. Where that may lie below the normal range, `least` has the bits to use."""
    bits = (exponent + BIAS) << MANTISSA_BITS
    return as_float(bits if least is None else jnp.maximum(bits, least))


def magnitude_bits(x: Array) -> Array:
    """Integers of x's own width that sort as |x| does, with infinity and NaN on top."""
    return lax.bitcast_convert_type(x, unsigned(x.dtype)) & (np.iinfo(unsigned(x.dtype)).max >> 1)


def widen(bits: Array, dtype: np.dtype) -> Array:
    """Turns the bits of a `dtype` number into those of the same float32."""
    if dtype == jnp.float16:
        half = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16)
        return as_bits(half.astype(jnp.float32))
    return bits.astype(jnp.int32) << (32 - 8 * dtype.itemsize)


def narrow(bits: Array, dtype: np.dtype) -> Array:
    """Rounds a float32 that is not NaN to nearest even, and gives the bits of the `dtype`."""
    if dtype == jnp.float16:
        return lax.bitcast_convert_type(as_float(bits).astype(dtype), jnp.uint16)
    if dtype == jnp.bfloat16:
        return bits + 0x7FFF + (bits >> 16 & 1) >> 16
    return bits


def float32_bits(x: Array) -> Array:
    # Going through integers stops XLA from handing over a fused value that it has not rounded.
    return widen(lax.bitcast_convert_type(x, unsigned(x.dtype)), x.dtype)
