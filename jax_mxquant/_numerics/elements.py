"""Elements, apart from any scale: rounding to their grid, and their codes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._numerics.floats import (
    BINADE,
    INFINITY,
    MANTISSA_BITS,
    as_bits,
    as_float,
    constant,
)
from jax_mxquant._spec.formats import Element, ElementKind

_HALF = np.finfo(np.float16)


class Rounded(NamedTuple):
    """A magnitude on the grid, as the bits of `anchor + magnitude` and of `anchor`.

    In the binade from 2^e, the grid has steps of 2^(e - m), for m bits of mantissa. The anchor is
    2^(e + 23 - m), whose last bit is worth one such step. Adding it therefore rounds to nearest
    even, and the low bits of the sum count steps from zero. In E2M1, 2.6 has e = 1 and the anchor
    2^23. The sum is 2^23 + 3, so the magnitude is 3 steps of 1. Subnormals take the lowest e.
    """

    total: Array
    anchor: Array | int

    @property
    def magnitude(self) -> Array:
        if not isinstance(self.anchor, int):
            return as_float(self.total) - as_float(self.anchor)
        # With one binade the anchor is a constant, and XLA would cancel it against the addition.
        step = as_float((self.anchor & INFINITY) - MANTISSA_BITS * BINADE)
        return (self.total - self.anchor).astype(jnp.float32) * step


def round_to_grid(
    element: Element,
    exact: Array,
    source: Array,
    round_mode: str,
    noise: Array | None = None,
    *,
    saturate: bool = True,
) -> Rounded:
    """Rounds the magnitude `exact`, which was scaled from the signed number `source`.

    Every mode starts from the nearest element, and then may move one step. Stochastic rounding
    needs `noise` in (0, 1). Unless it is to `saturate`, the grid goes on past the largest element.
    """
    if saturate:
        exact = jnp.minimum(exact, constant(element.largest))
    binade: Array | int = constant(2.0**element.min_exponent)
    stretch = (BINADE + _first_count(element)) / 2**element.mantissa_bits  # from binade to anchor
    anchor: Array | int = constant(as_float(binade) * stretch)
    if element.max_exponent > element.min_exponent:
        binade = jnp.maximum(exact & INFINITY, binade)
        anchor = as_bits(as_float(binade) * stretch)  # A product fuses with the sums below.
    exact = _lift_ties(exact, round_mode)
    rounded = Rounded(as_bits(as_float(exact) + as_float(anchor)), anchor)
    nearest = rounded.magnitude
    if round_mode == "floor":
        # Truncate. Below zero, go one step past the truncation of the next smaller magnitude,
        # which is also right where scaling underflowed to 0.
        negative = (source & source - 1) >> 31  # -1 below zero, and 0 for -0
        too_far = jnp.maximum(exact + negative, 0) - as_bits(nearest) >> 31
        return Rounded(rounded.total + too_far - negative, anchor)
    if noise is None:
        return rounded
    # Leave the nearest element with a chance equal to the distance from it, in steps.
    draw = noise * as_float(binade - element.mantissa_bits * BINADE)
    above = as_float(exact) - nearest
    up, down = as_bits(draw - above) >> 31, as_bits(draw + above) >> 31  # -1 where it is beyond
    return Rounded(rounded.total - up + down, anchor)


def _lift_ties(exact: Array, round_mode: str) -> Array:
    """For ties away from zero, the last bit lifts a tie, and nothing else, over the midpoint."""
    return exact | 1 if round_mode == "round" else exact


def _dropped_bits(element: Element) -> int:
    return MANTISSA_BITS - element.mantissa_bits


def _first_count(element: Element) -> int:
    """An even number of steps inside each anchor, which saves `encode` a subtraction.

    A magnitude's code is its count of steps, plus 2^m for each binade above the lowest. The
    anchor's exponent, shifted down, is that second term plus a constant. This cancels the constant
    in the low byte.
    """
    dropped = _dropped_bits(element)
    return -(constant(2.0 ** (element.min_exponent + dropped)) >> dropped) % 256


def encode(element: Element, rounded: Rounded, source: Array) -> Array:
    """The code of a rounded magnitude with the sign of `source`, in the low byte."""
    code = rounded.total + (rounded.anchor >> _dropped_bits(element))
    if element.kind is ElementKind.INTEGER:
        negative = source >> 31
        return (code ^ negative) - negative & (1 << element.bits) - 1
    return code | _sign_bit(element, source)


def encode_nearest(element: Element, exact: Array, source: Array, round_mode: str) -> Array:
    """`encode` of `round_to_grid` for a float, in less integer work if it has few binades.

    Within a binade, the code is a straight line over the magnitude. Each line is half as steep as
    the one before, so the lowest is the one that applies. In E2M1 they are 2v, v + 2 and v/2 + 4.
    """
    magnitude, anchor = as_float(_lift_ties(exact, round_mode)), 2.0**MANTISSA_BITS
    code: Any = constant(anchor + element.largest_code)
    for index, exponent in enumerate(range(element.min_exponent, element.max_exponent + 1)):
        steps = magnitude * 2.0 ** (element.mantissa_bits - exponent)
        code = jnp.minimum(code, as_bits(steps + (anchor + (index << element.mantissa_bits))))
    return code | _sign_bit(element, source)


def _sign_bit(element: Element, source: Array) -> Array:
    return (source >> 32 - element.bits) & (1 << element.bits - 1)


def sign(element: Element, rounded: Rounded, source: Array) -> Array:
    """1 where the code of `encode` is negative, and otherwise 0."""
    if element.kind is ElementKind.INTEGER:  # There is no -0.
        source &= rounded.anchor - rounded.total
    return (source >> 31) & 1


def unit(element: Element) -> float:
    """What 1 is worth in the result of `decode`. Callers fold it into the scale."""
    if element.kind is ElementKind.INTEGER:
        return 2.0 ** (element.min_exponent - element.mantissa_bits - (16 - element.bits))
    return 2.0 ** (element.min_exponent - _HALF.minexp)


def decode(element: Element, words: Array, position: Array | int = 0) -> Array:
    """The float32 value, in `unit`s, of the code that starts at bit `position` of each uint16.

    A float's fields are moved to those of a float16, which has the same subnormals, infinity and
    NaN. One instruction then converts it.
    """
    on_top = lax.bitcast_convert_type(words << 16 - element.bits - position, jnp.int16)
    if element.kind is ElementKind.INTEGER:
        return (on_top & -(1 << 16 - element.bits)).astype(jnp.float32)
    magnitude = _in_half(element, (1 << element.bits - 1) - 1)
    half = on_top >> 16 - element.bits - _HALF.nmant + element.mantissa_bits & magnitude - (1 << 15)
    if element.has_nan and not element.has_infinity:
        # All ones, the code of NaN, carry into the one bit of exponent that float16 has more.
        half |= half + _in_half(element, 1) & _in_half(element, 1 << element.bits - 1)
    return _from_half(half)


def decode_magnitude(element: Element, codes: Array) -> Array:
    """The absolute value of each finite uint16 code. It is `decode` with no sign to move."""
    if element.kind is ElementKind.INTEGER:
        return jnp.abs(decode(element, codes)) * unit(element)
    return _from_half(_in_half(element, codes & (1 << element.bits - 1) - 1)) * unit(element)


def _in_half(element: Element, magnitude: Any) -> Any:
    return magnitude << _HALF.nmant - element.mantissa_bits


def _from_half(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)
