"""The arithmetic of each kind of scale."""

from typing import Protocol

import numpy as np
from jax import Array

from jax_mxquant._numerics.scales import e4m3, e8m0
from jax_mxquant._spec.formats import Element, Format, ScaleKind
from jax_mxquant._spec.schemes import Scheme


class Arithmetic(Protocol):
    """A block's *factor* is the integer in which a kind holds its whole scale while it computes."""

    def choose(
        self, largest: Array, scheme: Scheme, dtype: np.dtype, tensor_scale: Array | None = None
    ) -> tuple[Array, Array | None]:
        """Scale bytes, from the largest magnitude of each block, and any tensor scale."""

    def factors(self, scale: Array, tensor_scale: Array | None) -> Array:
        """Those of stored scales."""

    def is_nan(self, factor: Array) -> Array: ...

    def divide(self, bits: Array, factor: Array, element: Element, native: bool = False) -> Array:
        """The bits of |x| over the scale."""

    def multiply(self, magnitude: Array, factor: Array, dtype: np.dtype) -> Array:
        """The `dtype` bits of an element's magnitude times the scale's, kept finite."""

    def multiplier(self, factor: Array, times: float) -> Array:
        """The scale times a power of two as a float32, which is not finite for a NaN block."""

    def product_sign(self, sign: Array, factor: Array) -> Array:
        """That of an element times the scale, as 0 or 1. A NaN block is positive."""


_KINDS: dict[ScaleKind, Arithmetic] = {ScaleKind.E8M0: e8m0, ScaleKind.E4M3: e4m3}


def of(format: Format) -> Arithmetic:
    return _KINDS[format.scale]
