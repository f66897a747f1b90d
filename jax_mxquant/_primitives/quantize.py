"""The primitives that quantize and dequantize."""

from typing import Any

import numpy as np
from jax import Array

from jax_mxquant._numerics import noise
from jax_mxquant._primitives import rules
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.requests import Dequantize, Quantize, RoundTrip


def quantize(
    request: Quantize | RoundTrip, backend: str | None, x: Array, key: Array | None = None
) -> Any:
    return rules.bind(request, backend, x, None if key is None else noise.seed(key))


def dequantize(encoding: Encoding, stored: Stored, dtype: np.dtype | None = None) -> Array:
    return rules.bind(
        Dequantize(encoding, encoding.dtype if dtype is None else dtype), None, stored
    )


def _straight_through(
    request: RoundTrip, backend: str | None, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    return rules.bind(request, backend, *primals), tangents[0]


rules.define(RoundTrip.name, jvp=_straight_through)
rules.define(Dequantize.name)
rules.define("mx_quantize")
rules.define("mx_quantize_dual")
rules.define("dynamic_mx_quant")
rules.define("dynamic_block_mx_quant")
