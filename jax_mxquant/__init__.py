"""Microscaling (MX) quantization for JAX."""

from jax_mxquant.array import MXArray
from jax_mxquant.operators import dynamic_block_mx_quant, dynamic_mx_quant
from jax_mxquant.products import dot_general, matmul
from jax_mxquant.quantization import dequantize, fake_quantize, quantize, quantize_dual
from jax_mxquant.recipes import MXFP4, MXFP8, Product, Quantizer, Recipe
from jax_mxquant.report import ErrorReport, error_report

__all__ = [
    "MXFP4",
    "MXFP8",
    "ErrorReport",
    "MXArray",
    "Product",
    "Quantizer",
    "Recipe",
    "dequantize",
    "dot_general",
    "dynamic_block_mx_quant",
    "dynamic_mx_quant",
    "error_report",
    "fake_quantize",
    "matmul",
    "quantize",
    "quantize_dual",
]
