"""Elements under their scales, one by one: from numbers to codes, and back.

Numbers are float32 bits (see `floats`), and scales are int32 factors (see `scales`).

With `native`, the caller promises IEEE subnormals and saturating FP8 casts, as on NVIDIA GPUs, and
float elements under E8M0 scales. That shortens two steps, applying the scale and casting, and
changes no result. Under ordinary scales, the shorter way to apply one is right on any hardware.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._numerics import elements, floats, scales
from jax_mxquant._numerics.floats import as_bits, as_float, constant
from jax_mxquant._numerics.scales import e8m0
from jax_mxquant._spec.formats import E4M3FN, E5M2, Element, ElementKind, Format
from jax_mxquant._spec.schemes import Scheme


def encode(
    scheme: Scheme, bits: Array, factor: Array, noise: Array | None = None, *, native: bool = False
) -> Array:
    """The code of each element, in the low byte. `noise` in (0, 1) rounds stochastically."""
    format = scheme.format
    if native:
        code = (_cast if format in (E4M3FN, E5M2) else _count)(scheme, bits, factor, noise)
        # A mask joins the step before it, where a select would be one more.
        return code & e8m0.unless_nan(factor).astype(code.dtype)
    code = elements.encode(format.element, _round(scheme, bits, factor, noise, native), bits)
    return jnp.where(scales.of(format).is_nan(factor), 0, code)


def decode(format: Format, dtype: np.dtype, codes: Array, factor: Array) -> Array:
    """The value of each code under its scale."""
    element, scale = format.element, scales.of(format)
    codes = codes.astype(jnp.uint16)
    sign, absolute = codes >> element.bits - 1, codes & (1 << element.bits - 1) - 1
    magnitude = scale.multiply(elements.decode_magnitude(element, codes), factor, dtype)
    is_nan = scale.is_nan(factor)
    # Other tools may write the codes past the largest value.
    if element.has_nan:
        is_nan |= absolute > element.largest_code + element.has_infinity
    if element.has_infinity:
        magnitude = jnp.where(
            absolute == element.largest_code + 1, constant(np.inf, dtype), magnitude
        )
    return _assemble(format, dtype, magnitude, sign, factor, is_nan)


def lift(format: Format, dtype: np.dtype) -> float:
    """A power of two that keeps the multiplier of `decode_lifted` clear of the subnormals."""
    return 1 if dtype == jnp.float16 else max(2 / elements.unit(format.element), 1)


def decode_lifted(
    format: Format, dtype: np.dtype, words: Array, position: int, factor: Array
) -> Array:
    """`decode` times `lift` in float32, in a third of the instructions, for a product.

    Where `decode` would saturate or give NaN, and near the top of the range, this is not finite.
    It flushes subnormals, as the product would.
    """
    times = elements.unit(format.element) * lift(format, dtype)
    value = elements.decode(format.element, words, position) * scales.of(format).multiplier(
        factor, times
    )
    if dtype == jnp.float16 or format.has_tensor_scale:  # Otherwise `dtype` holds the value.
        return as_float(floats.widen(floats.narrow(as_bits(value), dtype), dtype))
    return value


def largest_lifted(format: Format, dtype: np.dtype, factor: Array) -> Array:
    """`decode_lifted` is finite under a scale if this is."""
    # An integer reaches one step further below zero.
    top = format.element.largest_code + (format.element.kind is ElementKind.INTEGER)
    return decode_lifted(format, dtype, jnp.uint16(top), 0, factor)


def is_ordinary(format: Format, dtype: np.dtype, factor: Array) -> Array:
    """Whether no element under the scale is too large, or a subnormal float32."""
    smallest = decode_lifted(format, np.dtype(np.float32), jnp.uint16(1), 0, factor)
    is_normal = jnp.abs(smallest) >= 2.0**-100 * lift(format, np.dtype(np.float32))
    return is_normal & jnp.isfinite(largest_lifted(format, dtype, factor))


def decode_ordinary(format: Format, dtype: np.dtype, codes: Array, factor: Array) -> Array:
    """`decode` under a scale that `is_ordinary`, in half the instructions."""
    single = np.dtype(np.float32)
    unrounded = decode_lifted(format, single, codes.astype(jnp.uint16), 0, factor)
    bits = as_bits(unrounded * (1 / lift(format, single)))
    if format.element.has_nan:  # Other NaNs lie above the usual one, with either sign.
        bits = jnp.minimum(bits & floats.MAGNITUDE, constant(np.nan)) | bits & ~floats.MAGNITUDE
    return _narrowed(format, dtype, bits)


def round_trip_ordinary(
    scheme: Scheme, dtype: np.dtype, bits: Array, factor: Array, noise: Array | None = None
) -> Array:
    """`round_trip` of zeros, or under a scale that `is_ordinary`. There no subnormal matters."""
    format, rounded = scheme.format, _round(scheme, bits, factor, noise, native=True)
    magnitude = rounded.magnitude * scales.of(format).multiplier(factor, 1)
    sign = elements.sign(format.element, rounded, bits) << 31
    return _narrowed(format, dtype, as_bits(magnitude) | sign)


def _narrowed(format: Format, dtype: np.dtype, bits: Array) -> Array:
    is_held = dtype == jnp.bfloat16 and not format.has_tensor_scale
    narrowed = bits >> 16 if is_held else floats.narrow(bits, dtype)
    return lax.bitcast_convert_type(narrowed.astype(floats.unsigned(dtype)), dtype)


def round_trip(
    scheme: Scheme,
    dtype: np.dtype,
    bits: Array,
    factor: Array,
    noise: Array | None = None,
    *,
    native: bool = False,
) -> Array:
    """What `decode` would make of `encode`, without the codes in between."""
    format, scale = scheme.format, scales.of(scheme.format)
    rounded = _round(scheme, bits, factor, noise, native)
    if native:
        return _cast_back(dtype, rounded.magnitude, bits, factor)
    magnitude = scale.multiply(rounded.magnitude, factor, dtype)
    sign = elements.sign(format.element, rounded, bits)
    return _assemble(format, dtype, magnitude, sign, factor, scale.is_nan(factor))


def _round(
    scheme: Scheme, bits: Array, factor: Array, noise: Array | None, native: bool
) -> elements.Rounded:
    element = scheme.format.element
    exact = scales.of(scheme.format).divide(bits, factor, element, native)
    return elements.round_to_grid(element, exact, bits, scheme.round_mode, noise)


def _cast(scheme: Scheme, bits: Array, factor: Array, noise: Array | None) -> Array:
    """Encodes with the hardware's FP8 cast, which by itself rounds to nearest even."""
    element = scheme.format.element
    if scheme.round_mode == "rint":
        value = as_float(bits) * e8m0.native_inverse(factor)
    else:
        exact = e8m0.divide(bits, factor, element, native=True)
        rounded = elements.round_to_grid(
            element, exact, bits, scheme.round_mode, noise, saturate=False
        )
        value = floats.with_sign(rounded.magnitude, bits)
    return _hardware_cast(element, value)


def _count(scheme: Scheme, bits: Array, factor: Array, noise: Array | None) -> Array:
    """Encodes elements that the hardware has no cast for."""
    element = scheme.format.element
    if scheme.round_mode in ("rint", "round"):
        exact = e8m0.divide(bits, factor, element, native=True)
        return elements.encode_nearest(element, exact, bits, scheme.round_mode)
    return elements.encode(element, _round(scheme, bits, factor, noise, native=True), bits)


def _hardware_cast(element: Element, value: Array) -> Array:
    """It saturates, which the cast of XLA and of NumPy does not."""
    return lax.bitcast_convert_type(value.astype(element.storage), jnp.uint8)


def _cast_back(dtype: np.dtype, magnitude: Array, bits: Array, factor: Array) -> Array:
    """Decodes with the hardware's product, which is exact, and its cast to `dtype`."""
    finite = jnp.minimum(magnitude * e8m0.native_scale(factor), float(jnp.finfo(dtype).max))
    unsigned = floats.unsigned(dtype)
    value = lax.bitcast_convert_type(floats.with_sign(finite, bits).astype(dtype), unsigned)
    kept = e8m0.unless_nan(factor).astype(unsigned)
    return lax.bitcast_convert_type(value & kept | constant(np.nan, dtype) & ~kept, dtype)


def _assemble(
    format: Format, dtype: np.dtype, magnitude: Array, sign: Array, factor: Array, is_nan: Array
) -> Array:
    """A `dtype` number from the bits of its magnitude, and its element's sign of 0 or 1."""
    unsigned = floats.unsigned(dtype)
    bits = jnp.where(is_nan, constant(np.nan, dtype), magnitude.astype(unsigned))
    # The sign comes last and is no select, because LLVM makes a final select one of floats, and
    # then does it lane by lane.
    sign = scales.of(format).product_sign(sign.astype(unsigned), factor)
    return lax.bitcast_convert_type(bits | sign << 8 * dtype.itemsize - 1, dtype)
