"""The arithmetic of MX, element by element. Every backend written in Python calls this.

Numbers travel as the int32 bits of a float32. XLA's CPU backend flushes subnormals and can
lose NaN in a float maximum; bits do neither, and those of magnitudes sort as the numbers do.

With `native`, the caller promises IEEE subnormals and FP8 casts in hardware, as on NVIDIA
GPUs. That shortens two steps, applying the scale and casting, and changes no result.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_mxquant.formats import NAN_SCALE, Format
from jax_mxquant.scheme import Scheme

MANTISSA_BITS = 23
BIAS = 127
BINADE = 1 << MANTISSA_BITS  # adding this to the bits doubles the number
INFINITY = 255 * BINADE  # also the mask of the exponent
MAGNITUDE = 2**31 - 1


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _bits(number: Array) -> Array:
    return lax.bitcast_convert_type(number, jnp.int32)


def _unsigned(dtype: DTypeLike) -> np.dtype:
    return np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")


def _constant(number: float, dtype: DTypeLike = np.float32) -> int:
    """The bits of a positive number."""
    return int(np.array(number, dtype).view(_unsigned(dtype)))


def _power_of_two(exponent: Array, least: int | None = None) -> Array:
    """2^exponent. Where that may lie below the normal range, `least` has the bits to use."""
    bits = (exponent + BIAS) << MANTISSA_BITS
    return _float(bits if least is None else jnp.maximum(bits, least))


def _native_inverse(scale: Array) -> Array:
    return _power_of_two(BIAS - scale, least=_constant(2.0**-BIAS))


def magnitude_bits(x: Array) -> Array:
    """Integers that sort as |x| does, with infinity and NaN on top."""
    unsigned = _unsigned(x.dtype)
    return lax.bitcast_convert_type(x, unsigned) & (np.iinfo(unsigned).max >> 1)


def widen(bits: Array, dtype: np.dtype) -> Array:
    """Turns the bits of a `dtype` number into those of the same float32."""
    if dtype == jnp.float16:
        half = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16)
        return _bits(half.astype(jnp.float32))
    return bits.astype(jnp.int32) << (32 - 8 * dtype.itemsize)


def float32_bits(x: Array) -> Array:
    # Going through integers stops XLA from handing over a fused value that it has not rounded.
    return widen(lax.bitcast_convert_type(x, _unsigned(x.dtype)), x.dtype)


def scale_bytes(largest: Array, scheme: Scheme, dtype: np.dtype) -> Array:
    """The scale byte of each block of `dtype` numbers, from its largest magnitude."""
    emax = scheme.format.max_exponent
    # A significand above the threshold carries into the exponent.
    carry = _constant(2.0) - 1 - _constant(scheme.scale_threshold(dtype))
    normalized = jnp.minimum(largest, INFINITY - 1) - BINADE
    if emax == 0:  # Only here can a subnormal maximum carry to a byte above 0.
        normalized += jnp.minimum(normalized, 0)
    exponent = ((normalized + carry) >> MANTISSA_BITS) + 1
    byte = jnp.minimum(jnp.maximum(exponent - emax, 0), NAN_SCALE - 1)
    return jnp.where(largest >= INFINITY, NAN_SCALE, byte)


def divide(bits: Array, scale: Array, format: Format, native: bool = False) -> Array:
    """|x| over the scale: exact, unless it is far below every element."""
    magnitude = bits & MAGNITUDE
    if native:
        return _bits(_float(magnitude) * _native_inverse(scale))
    if format.max_exponent < 2:  # Only here can the scale be 2^127, whose inverse is subnormal.
        half = (BIAS - scale) >> 1
        normal = _float(magnitude) * _power_of_two(half) * _power_of_two(BIAS - scale - half)
    else:
        normal = _float(magnitude) * _power_of_two(BIAS - scale)
    # Read as an integer, a subnormal counts units of 2^-149. Any other number reads too low.
    subnormal = magnitude.astype(jnp.float32) * _power_of_two(BIAS - scale - 149, least=0)
    return jnp.maximum(_bits(normal), _bits(subnormal))


def _round(
    bits: Array, scale: Array, noise: Array | None, scheme: Scheme, native: bool
) -> tuple[Array, Array]:
    """Returns (anchor + rounded |element|, anchor).

    The anchor's last bit is worth one step of the format. So float32 addition does the rounding,
    to nearest even, and leaves a count of steps in the low bits.
    """
    format = scheme.format
    shift = MANTISSA_BITS - format.mantissa_bits
    exact = jnp.minimum(divide(bits, scale, format, native), _constant(format.largest))
    binade = jnp.maximum(exact & INFINITY, _constant(2.0**format.min_exponent))
    # The count starts at an even number that cancels the exponent's bias in `encode`, for free.
    start = -(_constant(2.0 ** (format.min_exponent + shift)) >> shift) % 256
    anchor = binade + (shift * BINADE + start)
    if scheme.round_mode == "round":
        exact |= 1  # lifts a tie, and nothing else, over the midpoint
    total = _bits(_float(exact) + _float(anchor))
    nearest = _float(total) - _float(anchor)
    if scheme.round_mode == "floor":
        exact = jnp.maximum(exact, jnp.minimum(bits & MAGNITUDE, 1))  # underflow is not zero
        up, down = (bits < 0) & (exact > _bits(nearest)), (bits >= 0) & (exact < _bits(nearest))
    elif noise is not None:
        # Leave the nearest element with a chance equal to the distance from it, in steps.
        draw = noise * _float(binade - format.mantissa_bits * BINADE)
        up, down = _float(exact) - nearest > draw, nearest - _float(exact) > draw
    else:
        return total, anchor
    return total + up.astype(jnp.int32) - down.astype(jnp.int32), anchor


def _cast(bits: Array, scale: Array, format: Format) -> Array:
    """Rounds to nearest with the hardware's FP8 cast."""
    exact = _float(bits) * _native_inverse(scale)
    clamped = jnp.minimum(jnp.maximum(exact, -format.largest), format.largest)
    element = jnp.where(scale == NAN_SCALE, 0, clamped).astype(format.storage)
    return lax.bitcast_convert_type(element, jnp.uint8)


def encode(
    scheme: Scheme, bits: Array, scale: Array, noise: Array | None = None, *, native: bool = False
) -> Array:
    """The code of each element, in the low byte. `noise` in (0, 1) rounds stochastically."""
    format = scheme.format
    if native and format.bits == 8 and scheme.round_mode == "rint":
        return _cast(bits, scale, format)
    total, anchor = _round(bits, scale, noise, scheme, native)
    code = total + (anchor >> (MANTISSA_BITS - format.mantissa_bits))
    sign = (bits >> (32 - format.bits)) & (1 << (format.bits - 1))
    return jnp.where(scale == NAN_SCALE, 0, code | sign)


def multiply(element: Array, scale: Array, dtype: np.dtype) -> Array:
    """The `dtype` bits of |element| times the scale, rounded once and kept finite."""
    info = jnp.finfo(dtype)
    shift = MANTISSA_BITS - info.nmant
    # Elements are short, so only a subnormal product needs rounding, again by an anchor.
    smallest_normal = jnp.maximum(info.minexp + 2 * BIAS - scale, 1) << MANTISSA_BITS
    anchor = smallest_normal + shift * BINADE
    subnormal = _bits(element + _float(anchor)) - anchor
    offset = (scale - 2 * BIAS + 1 - info.minexp) << info.nmant
    normal = ((_bits(element) >> shift) + offset).astype(jnp.uint32)
    finite = jnp.minimum(normal, _constant(float(info.max), dtype)).astype(jnp.int32)
    return jnp.where(_bits(element) < smallest_normal, subnormal, finite)


def _finish(magnitude: Array, sign: Array, scale: Array, is_nan: Array, dtype: np.dtype) -> Array:
    """A `dtype` number from the bits of its magnitude, and a sign of 0 or 1."""
    unsigned = _unsigned(dtype)
    bits = jnp.where(is_nan, _constant(np.nan, dtype), magnitude.astype(unsigned))
    # A NaN block is positive. That is not a select, and the sign comes last, because LLVM makes a
    # final select one of floats, and then does it lane by lane.
    sign = sign.astype(unsigned) & ~((scale.astype(unsigned) + 1) >> 8)
    return lax.bitcast_convert_type(bits | sign << 8 * dtype.itemsize - 1, dtype)


def decode(codes: Array, scale: Array, format: Format, dtype: np.dtype) -> Array:
    """The value of each code under its scale."""
    sign = 1 << (format.bits - 1)
    code = codes & (sign - 1)
    smallest_normal = 2.0**format.min_exponent
    as_normal = _float(
        (code << (MANTISSA_BITS - format.mantissa_bits)) + _constant(smallest_normal / 2)
    )
    # A subnormal code has no leading one, and the exponent of the next binade.
    element = _float(jnp.minimum(_bits(as_normal), _bits(2 * as_normal - smallest_normal)))
    magnitude = multiply(element, scale, dtype)
    is_nan = scale == NAN_SCALE
    if format.bits == 8:  # Other tools may write the codes past the largest value.
        first_special = _constant(format.largest, format.storage) + 1
        is_nan |= code >= first_special + format.has_infinity
        if format.has_infinity:
            magnitude = jnp.where(code == first_special, _constant(np.inf, dtype), magnitude)
    return _finish(magnitude, codes >> (format.bits - 1), scale, is_nan, dtype)


def round_trip(
    scheme: Scheme,
    dtype: np.dtype,
    bits: Array,
    scale: Array,
    noise: Array | None = None,
    *,
    native: bool = False,
) -> Array:
    """What `decode` would make of `encode`, without the codes in between."""
    total, anchor = _round(bits, scale, noise, scheme, native)
    magnitude = multiply(_float(total) - _float(anchor), scale, dtype)
    return _finish(magnitude, (bits >> 31) & 1, scale, scale == NAN_SCALE, dtype)
