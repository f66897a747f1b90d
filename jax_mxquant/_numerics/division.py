"""Correctly rounded float32 division, which XLA does not promise.

It turns a division by a constant or a broadcast into a multiplication, and an accelerator may
divide only approximately.
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant._numerics.floats import BIAS, BINADE, INFINITY, MANTISSA_BITS, as_bits, as_float


def quotient(numerator: Array, denominator: Array) -> Array:
    """Divides the bits of two magnitudes. A subnormal numerator or quotient counts as zero.

    The denominator must be normal, and the quotient finite.
    """
    return lax.platform_dependent(numerator, denominator, cpu=in_hardware, default=by_remainder)


def in_hardware(numerator: Array, denominator: Array) -> Array:
    # A divisor that depends on the numerator is no broadcast. The barrier sees to that also where
    # the numerator is a constant.
    subnormal = numerator < lax.optimization_barrier(jnp.int32(BINADE))
    divisor = jnp.where(subnormal, INFINITY, denominator)
    return as_bits(as_float(numerator) / as_float(divisor))


def by_remainder(numerator: Array, denominator: Array) -> Array:
    """Estimates the quotient of the significands, and corrects it by its exact remainder.

    With a / b in [1, 2), the result's significand is the integer nearest to 2^23 a / b, and there
    are no ties. An estimate n within 100 of that leaves 2^23 a - n b below 2^31, so int32 has it
    exactly, however the terms wrap around.
    """
    a, b = (bits & BINADE - 1 | BINADE for bits in (numerator, denominator))
    doubled = (a < b).astype(jnp.int32)
    a <<= doubled
    inverse = 1 / b.astype(jnp.float32)
    estimate = (a.astype(jnp.float32) * inverse * BINADE).astype(jnp.int32)
    remainder = (a << MANTISSA_BITS) - estimate * b
    # This floor errs only beside a whole number, where the comparison makes up for it.
    steps = jnp.floor(remainder.astype(jnp.float32) * inverse).astype(jnp.int32)
    significand = estimate + steps + (2 * (remainder - steps * b) > b).astype(jnp.int32)
    exponent = (numerator >> MANTISSA_BITS) - (denominator >> MANTISSA_BITS) - doubled + BIAS
    bits = (exponent - 1 << MANTISSA_BITS) + significand
    return jnp.where((numerator < BINADE) | (exponent < 1), 0, bits)
