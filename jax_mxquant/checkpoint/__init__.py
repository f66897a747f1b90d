"""Safetensors checkpoints with MX tensors, in the layouts of gpt-oss and compressed-tensors."""

from jax_mxquant.checkpoint.loading import load
from jax_mxquant.checkpoint.saving import save

__all__ = ["load", "save"]
