"""NVFP4's scales: an E4M3 number for each block, times a float32 for the whole matrix.

The factor is the bits of their float32 product.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant._numerics import elements, floats
from jax_mxquant._numerics.division import quotient
from jax_mxquant._numerics.floats import BINADE, INFINITY, MAGNITUDE, as_bits, as_float, constant
from jax_mxquant._spec.formats import E4M3FN, Element
from jax_mxquant._spec.schemes import Scheme

_SCALE = E4M3FN.element
_NAN, _ONE = 0x7F, 0x38
# Above this, the smallest element under the smallest scale is still a normal float32.
_SMALLEST_TENSOR_SCALE = 2.0**-114


def choose(
    largest: Array, scheme: Scheme, dtype: np.dtype, tensor_scale: Array | None = None
) -> tuple[Array, Array]:
    top_element, special = scheme.format.element.largest, largest >= INFINITY
    finite = jnp.where(special, 0, largest)
    if tensor_scale is None:
        peak = finite.max(tuple(range(-scheme.tensor_rank, 0)), initial=0, keepdims=True)
        ratio = quotient(peak, jnp.int32(constant(top_element * _SCALE.largest)))
        tensor_scale = as_float(jnp.maximum(ratio, constant(_SMALLEST_TENSOR_SCALE)))
    exact = quotient(finite, as_bits(top_element * tensor_scale))
    code = elements.encode(_SCALE, elements.round_to_grid(_SCALE, exact, exact, "rint"), exact)
    byte = jnp.where(finite < BINADE, _ONE, jnp.maximum(code & 0xFF, 1))
    return jnp.where(special, _NAN, byte), tensor_scale


def factors(scale: Array, tensor_scale: Array | None) -> Array:
    assert tensor_scale is not None
    value = elements.decode(_SCALE, scale.astype(jnp.uint16)) * elements.unit(_SCALE)
    return as_bits(value * tensor_scale)


def is_nan(factor: Array) -> Array:
    return factor & MAGNITUDE >= INFINITY


def divide(bits: Array, factor: Array, element: Element, native: bool = False) -> Array:
    return quotient(bits & MAGNITUDE, factor)


def multiply(magnitude: Array, factor: Array, dtype: np.dtype) -> Array:
    # The first mask only stops XLA from moving a constant in the magnitude over to the scale.
    product = as_bits(as_float(as_bits(magnitude) & MAGNITUDE) * as_float(factor & MAGNITUDE))
    return floats.narrow(jnp.minimum(product, constant(float(jnp.finfo(dtype).max))), dtype)


def multiplier(factor: Array, times: float) -> Array:
    return as_float(factor) * times


def product_sign(sign: Array, factor: Array) -> Array:
    return (sign ^ (factor < 0).astype(sign.dtype)) & (~is_nan(factor)).astype(sign.dtype)
