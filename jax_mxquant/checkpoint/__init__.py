"""Safetensors checkpoints with MX tensors, in the layouts of gpt-oss and compressed-tensors."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_mxquant import arguments
from jax_mxquant.array import MXArray
from jax_mxquant.checkpoint import files, layouts

__all__ = ["load", "save"]


def load(
    path: str | os.PathLike[str], select: Callable[[str], bool] | None = None
) -> dict[str, MXArray | jax.Array | np.ndarray]:
    """Reads a safetensors file, a folder of shards, or their index.

    Args:
      path: the file, folder or index.
      select: gets each name as it will be returned, and says whether to load it.

    Returns:
      An `MXArray` for each MX tensor, named NAME (gpt-oss) or LAYER.weight (compressed-tensors),
      and every other tensor as it is. While x64 is off, 64-bit tensors are NumPy arrays.
    """
    if select is not None and not callable(select):
        raise TypeError(f"select must be None or a function of a tensor's name; got {select!r}")
    entries = layouts.group(files.scan(Path(path)))
    return {name: each.load() for name, each in entries.items() if select is None or select(name)}


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, MXArray | jax.Array | np.ndarray],
    layout: str = "gpt-oss",
) -> None:
    """Writes one safetensors file. If anything fails, the old file stays whole.

    Args:
      path: the file to write or replace.
      tensors: arrays by name. An `MXArray` must be in whole blocks of 32 along its last axis.
      layout: "gpt-oss" for E2M1 arrays, or "compressed-tensors" for E2M1 and E4M3FN matrices
        named LAYER.weight.
    """
    path = Path(path)
    arguments.one_of("layout", layout, tuple(layouts.LAYOUTS))
    if path.is_dir() or path.suffix.lower() == ".json":
        raise ValueError(f"path must name a safetensors file, not a folder or an index; got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays; got {type(tensors).__name__}")

    stored: dict[str, Any] = {}
    for name, tensor in tensors.items():
        for part_name, part in _parts(name, tensor, layout).items():
            if part_name in stored:
                raise ValueError(f"tensor {name!r}: duplicate name {part_name!r} in the file")
            stored[part_name] = part

    planned = {name: files.Tensor(path, part.dtype, part.shape) for name, part in stored.items()}
    entries = layouts.group(planned)
    for name, tensor in tensors.items():
        if name not in entries or isinstance(tensor, MXArray) != bool(entries[name].spelling):
            raise ValueError(
                f"tensor {name!r} would not load back as it is: the names beside it change "
                "whether it reads as part of an MX array. Rename it, or pass an MXArray"
            )
    files.write(path, stored)


def _parts(name: str, tensor: Any, layout: str) -> dict[str, Any]:
    if not isinstance(name, str) or name == "__metadata__":
        raise ValueError(
            f"a tensor's name must be a string other than '__metadata__'; got {name!r}"
        )
    if isinstance(tensor, MXArray):
        return layouts.split(name, tensor, layout)
    if not isinstance(tensor, jax.Array | np.ndarray | np.generic):
        raise ValueError(
            f"tensor {name!r} must be an MXArray, or a JAX or NumPy array; got "
            f"{type(tensor).__name__}"
        )
    files.check_storable(name, tensor)
    return {name: tensor}
