"""Microscaling (MX) quantization for JAX."""

from jax_mxquant import _serialization
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.joining import concatenate, stack
from jax_mxquant._arrays.operators import dynamic_block_mx_quant, dynamic_mx_quant
from jax_mxquant._arrays.quantization import dequantize, fake_quantize, quantize, quantize_dual
from jax_mxquant._arrays.report import ErrorReport, error_report
from jax_mxquant._models.autocast import autocast
from jax_mxquant._models.quantization import quantize_weights
from jax_mxquant._products.fronts import dot_general, einsum, matmul, ragged_dot
from jax_mxquant._products.recipes import MXFP4, MXFP8, NVFP4, Product, Quantizer, Recipe

__all__ = [
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "ErrorReport",
    "MXArray",
    "Product",
    "Quantizer",
    "Recipe",
    "autocast",
    "concatenate",
    "dequantize",
    "dot_general",
    "dynamic_block_mx_quant",
    "dynamic_mx_quant",
    "einsum",
    "error_report",
    "fake_quantize",
    "matmul",
    "quantize",
    "quantize_dual",
    "quantize_weights",
    "ragged_dot",
    "stack",
]

_serialization.publish(__name__)
