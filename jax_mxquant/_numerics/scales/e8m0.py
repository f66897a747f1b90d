"""Scales that are powers of two. The factor is the scale byte c, which stands for 2^(c - 127)."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant._numerics.floats import (
    BIAS,
    BINADE,
    INFINITY,
    MAGNITUDE,
    MANTISSA_BITS,
    as_bits,
    as_float,
    constant,
    power_of_two,
)
from jax_mxquant._spec.formats import Element
from jax_mxquant._spec.schemes import Scheme

_NAN = 255


def choose(
    largest: Array, scheme: Scheme, dtype: np.dtype, tensor_scale: Array | None = None
) -> tuple[Array, None]:
    emax = scheme.format.element.max_exponent
    # A significand above the threshold carries into the exponent.
    carry = constant(2.0) - 1 - constant(scheme.scale_threshold(dtype))
    normalized = jnp.minimum(largest, INFINITY - 1) - BINADE
    if emax == 0:  # Only here can a subnormal maximum carry to a byte above 0.
        normalized += jnp.minimum(normalized, 0)
    exponent = ((normalized + carry) >> MANTISSA_BITS) + 1
    byte = jnp.minimum(jnp.maximum(exponent - emax, 0), _NAN - 1)
    return jnp.where(largest >= INFINITY, _NAN, byte), None


def factors(scale: Array, tensor_scale: Array | None) -> Array:
    return scale


def is_nan(factor: Array) -> Array:
    return factor == _NAN


def unless_nan(factor: Array) -> Array:
    """A mask of all ones, or of none for a NaN block."""
    return factor - _NAN >> 8


def native_scale(factor: Array) -> Array:
    """The scale, for hardware that keeps subnormals."""
    return power_of_two(factor - BIAS, least=constant(2.0**-BIAS))


def native_inverse(factor: Array) -> Array:
    """One over the scale, for hardware that keeps subnormals."""
    return power_of_two(BIAS - factor, least=constant(2.0**-BIAS))


def divide(bits: Array, factor: Array, element: Element, native: bool = False) -> Array:
    """It is exact, unless it is far below every element."""
    magnitude = bits & MAGNITUDE
    if native:
        return as_bits(as_float(magnitude) * native_inverse(factor))
    if element.max_exponent < 2:  # Only here can the scale be 2^127, whose inverse is subnormal.
        half = (BIAS - factor) >> 1
        normal = as_float(magnitude) * power_of_two(half) * power_of_two(BIAS - factor - half)
    else:
        normal = as_float(magnitude) * power_of_two(BIAS - factor)
    # Read as an integer, a subnormal counts units of 2^-149. Any other number reads too low.
    subnormal = magnitude.astype(jnp.float32) * power_of_two(BIAS - factor - 149, least=0)
    return jnp.maximum(as_bits(normal), as_bits(subnormal))


def multiply(magnitude: Array, factor: Array, dtype: np.dtype) -> Array:
    info = jnp.finfo(dtype)
    shift = MANTISSA_BITS - info.nmant
    # Elements are short, so only a subnormal product needs rounding, which an anchor does.
    smallest_normal = jnp.maximum(info.minexp + 2 * BIAS - factor, 1) << MANTISSA_BITS
    anchor = smallest_normal + shift * BINADE
    subnormal = as_bits(magnitude + as_float(anchor)) - anchor
    offset = (factor - 2 * BIAS + 1 - info.minexp) << info.nmant
    normal = ((as_bits(magnitude) >> shift) + offset).astype(jnp.uint32)
    finite = jnp.minimum(normal, constant(float(info.max), dtype)).astype(jnp.int32)
    return jnp.where(as_bits(magnitude) < smallest_normal, subnormal, finite)


def multiplier(factor: Array, times: float) -> Array:
    shift = int(math.log2(times))
    exponent = (
        jnp.minimum(factor + shift, _NAN)
        if shift >= 0
        else jnp.where(is_nan(factor), _NAN, jnp.maximum(factor + shift, 0))
    )
    return as_float(exponent << MANTISSA_BITS)


def product_sign(sign: Array, factor: Array) -> Array:
    return sign & ~((factor.astype(sign.dtype) + 1) >> 8)
