"""`save`: checks that everything will load back as it is, and then writes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_mxquant._arrays import arguments, array
from jax_mxquant._arrays.array import MXArray
from jax_mxquant.checkpoint import _conventions, _files, _folders, _notes, _pairing
from jax_mxquant.checkpoint._conventions import Convention
from jax_mxquant.checkpoint._files import Type
from jax_mxquant.checkpoint._loaded import Checkpoint
from jax_mxquant.checkpoint._loading import PathLike, Value
from jax_mxquant.checkpoint._pairing import Pair

_FORMAT_ENTRY = {"format": "pt"}  # transformers asks for it


def save(
    path: PathLike,
    tensors: Mapping[str, Value],
    layout: str | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes one safetensors file. If anything fails, the old file stays whole.

    Args:
      path: the file to write or replace.
      tensors: arrays by name. An `MXArray` must be in whole blocks of 32 along its last axis.
      layout: "gpt-oss" for E2M1 arrays, or "compressed-tensors" for E2M1 and E4M3FN matrices
        named LAYER.weight. With None, what `load` returned is stored as it was, other matrices
        named LAYER.weight as compressed-tensors, and the rest as gpt-oss.
      metadata: text by name. The default is that of what `load` returned.
    """
    path = Path(path)
    arguments.one_of("layout", layout, (None, *_conventions.LAYOUTS))
    if path.is_dir() or path.suffix.lower() == ".json":
        raise ValueError(f"path must name a safetensors file, not a folder or an index; got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays; got {type(tensors).__name__}")
    if metadata is None and isinstance(tensors, Checkpoint):
        metadata = _as_metadata(tensors.metadata)
    else:
        metadata = _FORMAT_ENTRY | _as_metadata({} if metadata is None else metadata)
    tensors = tensors if isinstance(tensors, Checkpoint) else Checkpoint(tensors)

    stored: dict[str, tuple[Type, Any]] = {}
    pairs = []
    for name, tensor in tensors.items():
        _check(name, tensor)
        if isinstance(tensor, MXArray):
            remembered = tensors.convention(name) if layout is None else None
            pairs.append(Pair(name, _convention(name, tensor, layout, remembered)))
            parts = _split(pairs[-1], tensor, tensors)
        else:
            parts = {name: (_files.type_of(name, tensor, tensors.stored_type(name)), tensor)}
        for part in parts.keys() & stored.keys():
            raise ValueError(f"tensor {name!r}: duplicate name {part!r} in the file")
        stored |= parts

    # `load` will look at the other shards of the file too.
    shards = _folders.other_shards(path)
    types = {name: each.type for shard in shards for name, each in shard.tensors.items()}
    types |= {name: type for name, (type, _) in stored.items()}
    theirs = [_as_metadata(shard.metadata) for shard in shards]
    unknowns = _pairing.unknowns(types, [metadata, *theirs])
    for pair in unknowns.keys() - set(pairs):
        is_ours = stored.keys() >= set(pair.parts)
        if is_ours and (not unknowns[pair] or isinstance(tensors.get(pair.name), MXArray)):
            raise ValueError(
                f"tensor {pair.parts[0]!r} would not load back as it is: with {pair.parts[1]!r} "
                "beside it, it reads as part of an MX array. Rename it, or pass an MXArray"
            )
    known = {p.name: _notes.Note(tensors[p.name].dtype.name, tuple(unknowns[p])) for p in pairs}
    _files.write(path, stored, metadata | _notes.encode(known))


def _as_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must map strings to strings; got {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map strings to strings; got {key!r}: {value!r}")
    # Ours describes the arrays of the file that it came from, and is written afresh.
    return {key: value for key, value in metadata.items() if key != _notes.KEY}


def _check(name: Any, tensor: Any) -> None:
    if not isinstance(name, str) or name == "__metadata__":
        raise ValueError(
            f"a tensor's name must be a string other than '__metadata__'; got {name!r}"
        )
    if not isinstance(tensor, MXArray | jax.Array | np.ndarray | np.generic):
        raise ValueError(
            f"tensor {name!r} must be an MXArray, or a JAX or NumPy array; got "
            f"{type(tensor).__name__}"
        )


def _convention(
    name: str, q: MXArray, layout: str | None, remembered: Convention | None
) -> Convention:
    is_linear = _conventions.is_layer_weight(name) and q.ndim == 2
    if layout is None:
        layout = "compressed-tensors" if is_linear else "gpt-oss"
    choices = [each for each in _conventions.CONVENTIONS if each.layout == layout]
    convention = remembered or next((c for c in choices if c.format.name == q.format), None)
    if convention is None:
        allowed = " or ".join(sorted({each.format.name for each in choices}))
    elif (q.axis, q.block_size) != (-1, _conventions.BLOCKS.size) or q.shape[-1] % q.block_size:
        allowed = "whole blocks of 32 along the last axis"
    elif convention.linear_only and not is_linear and not remembered:
        allowed = "matrices named LAYER.weight"
    else:
        return convention
    raise ValueError(f"tensor {name!r}: the {layout} layout holds only {allowed}; got {q!r}")


def _split(pair: Pair, q: MXArray, origin: Checkpoint) -> dict[str, tuple[Type, Any]]:
    (data, scale, _), _ = array.parts(q)
    elements, scales = pair.parts
    loaded_as = origin.stored_type(scales)
    scale_dtype = loaded_as.dtype if loaded_as and loaded_as.bits == 8 else scale.dtype
    return {
        elements: (Type(data.dtype, pair.convention.elements_shape(scale.shape)), data),
        scales: (Type(scale_dtype, scale.shape), scale),
    }
