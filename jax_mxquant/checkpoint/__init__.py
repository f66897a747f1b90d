"""Checkpoints with MX tensors: those that other tools publish, and new ones."""

from jax_mxquant import _serialization
from jax_mxquant.checkpoint._converting import convert
from jax_mxquant.checkpoint._loaded import Checkpoint
from jax_mxquant.checkpoint._loading import inspect, load
from jax_mxquant.checkpoint._saving import save

__all__ = ["Checkpoint", "convert", "inspect", "load", "save"]

_serialization.publish(__name__)
