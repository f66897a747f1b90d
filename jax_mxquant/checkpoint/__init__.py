"""Safetensors checkpoints with MX tensors, in the layouts of gpt-oss and compressed-tensors."""

from jax_mxquant import _serialization
from jax_mxquant.checkpoint._loaded import Checkpoint
from jax_mxquant.checkpoint._loading import load
from jax_mxquant.checkpoint._saving import save

__all__ = ["Checkpoint", "load", "save"]

_serialization.publish(__name__)
