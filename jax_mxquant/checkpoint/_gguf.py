"""The header of a GGUF file, through the `gguf` package. Its data is read like any other."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_mxquant.checkpoint import _files
from jax_mxquant.checkpoint._files import Contents, Tensor, Type, Version

SUFFIX = ".gguf"
_BLOCK_TYPES = "gguf.tensor_types"


def scan(path: Path) -> Contents:
    _files.require_content(path)
    try:
        import gguf
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{path} needs the gguf package: run `pip install ".[gguf]"` in a checkout of '
            "jax_mxquant, or `pip install gguf`"
        ) from error
    with Version.during(path) as version:
        try:
            reader = gguf.GGUFReader(path)
            metadata = {
                key: _as_text(field.contents())
                for key, field in reader.fields.items()
                if not key.startswith("GGUF.")  # The reader's own counts.
            }
        except (ValueError, LookupError, OverflowError) as error:
            raise ValueError(f"{path} is truncated, or not a GGUF file: {error}") from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise ValueError(f"{path} is big-endian; convert it with gguf-convert-endian")
    tensors, kinds = {}, {}
    for tensor in reader.tensors:
        kind, data = tensor.tensor_type.name, tensor.data
        data = data.view(jnp.bfloat16) if kind == "BF16" else data
        type = Type(np.dtype(data.dtype.name), data.shape)
        tensors[tensor.name] = Tensor(type, version, tensor.data_offset)
        if type.dtype == np.uint8:
            kinds[tensor.name] = kind
    formats = {"MXFP4": "e2m1", "NVFP4": "nvfp4"}
    if kinds:
        metadata[_BLOCK_TYPES] = json.dumps(kinds)
    return Contents(tensors, metadata, {n: formats[k] for n, k in kinds.items() if k in formats})


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
