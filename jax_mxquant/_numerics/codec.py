"""Elements under their scales, one by one: from numbers to codes, and back.

Numbers are float32 bits (see `floats`), and scales are int32 factors (see `scales`).

With `native`, the caller promises IEEE subnormals and FP8 casts in hardware, as on NVIDIA GPUs.
That shortens two steps, applying the scale and casting, and changes no result.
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
    if native and format in (E4M3FN, E5M2) and scheme.round_mode == "rint":
        return _cast(format.element, bits, factor)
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
    magnitude = scale.multiply(rounded.magnitude, factor, dtype)
    sign = elements.sign(format.element, rounded, bits)
    return _assemble(format, dtype, magnitude, sign, factor, scale.is_nan(factor))


def _round(
    scheme: Scheme, bits: Array, factor: Array, noise: Array | None, native: bool
) -> elements.Rounded:
    element = scheme.format.element
    exact = scales.of(scheme.format).divide(bits, factor, element, native)
    return elements.round_to_grid(element, exact, bits, scheme.round_mode, noise)


def _cast(element: Element, bits: Array, factor: Array) -> Array:
    """Rounds to nearest with the hardware's FP8 cast."""
    exact = as_float(bits) * e8m0.native_inverse(factor)
    clamped = jnp.minimum(jnp.maximum(exact, -element.largest), element.largest)
    cast = jnp.where(e8m0.is_nan(factor), 0, clamped).astype(element.storage)
    return lax.bitcast_convert_type(cast, jnp.uint8)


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
