"""`save`: checks that everything will load back as it is, and then writes it."""

from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_mxquant._arrays import arguments
from jax_mxquant._arrays.array import MXArray
from jax_mxquant.checkpoint import (
    _conventions,
    _files,
    _folders,
    _gguf,
    _notes,
    _splitting,
    _tensor_scales,
)
from jax_mxquant.checkpoint._descriptions import Configs, Marks
from jax_mxquant.checkpoint._files import Type
from jax_mxquant.checkpoint._loaded import Checkpoint
from jax_mxquant.checkpoint._loading import PathLike, Value
from jax_mxquant.checkpoint._notes import Note
from jax_mxquant.checkpoint._pairing import Headers, Weight

FORMAT_ENTRY = {"format": "pt"}  # transformers asks for it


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
      tensors: arrays by name. A new `MXArray` must be in whole blocks along its last axis.
      layout: "gpt-oss" for E2M1 arrays, or "compressed-tensors" for E2M1, E2M3, E4M3FN and NVFP4
        matrices named LAYER.weight. With None, what `load` returned is stored as it was, other
        matrices named LAYER.weight as compressed-tensors, and the rest as gpt-oss.
      metadata: text by name. The default is that of what `load` returned.
    """
    path = Path(path)
    arguments.one_of("layout", layout, (None, *_conventions.LAYOUTS))
    if path.is_dir() or path.suffix.lower() in (".json", _gguf.SUFFIX):
        raise ValueError(
            f"path must name a safetensors file, not a folder, an index or GGUF; got {path}"
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays; got {type(tensors).__name__}")
    if metadata is None and isinstance(tensors, Checkpoint):
        metadata = _as_metadata(tensors.metadata)
    else:
        metadata = FORMAT_ENTRY | _as_metadata({} if metadata is None else metadata)
    tensors = tensors if isinstance(tensors, Checkpoint) else Checkpoint(tensors)

    for name, tensor in tensors.items():
        _check(name, tensor)

    def marker(name: str) -> bytes | None:
        tensor = tensors.get(name)
        is_marker = isinstance(tensor, jax.Array | np.ndarray) and tensor.dtype == np.uint8
        return np.asarray(tensor).tobytes() if is_marker else None

    # `load` will look at the other shards of the file too.
    shards = _folders.other_shards(path)
    all_metadata = [metadata, *(_as_metadata(shard.metadata) for shard in shards)]
    marks = Marks(all_metadata, marker, {})
    stored: dict[str, tuple[Type, Any]] = {}
    weights = []
    for name, tensor in tensors.items():
        if isinstance(tensor, MXArray):
            weights.append(_splitting.choose(name, tensors, layout, marks))
            parts = _splitting.split(weights[-1], tensors)
        else:
            parts = {name: (_files.type_of(name, tensor, tensors.stored_type(name)), tensor)}
        for part in parts.keys() & stored.keys():
            raise ValueError(f"tensor {name!r}: duplicate name {part!r} in the file")
        stored |= parts

    types = {name: each.type for shard in shards for name, each in shard.tensors.items()}
    types |= {name: type for name, (type, _) in stored.items()}
    headers = Headers(types, all_metadata, {}, marks, Configs(path.parent))
    notes = {
        weight.name: _note(weight, tensors[weight.name], unknowns, headers, stored)
        for weight, unknowns in zip(weights, headers.unknowns(weights), strict=True)
    }
    notes |= _look_alikes(headers._replace(notes=notes), weights, stored.keys())
    _files.write(path, stored, metadata | _notes.encode(notes))


def _note(
    weight: Weight, q: MXArray, unknowns: list[str], headers: Headers, stored: Mapping[str, Any]
) -> Note:
    convention = weight.convention
    note = Note(None if q.dtype == weight.mark.dtype else q.dtype.name, tuple(unknowns))
    for place in _places(headers):
        found = place.candidate(weight.parts[0])
        if not found or not found.convention.reads_like(convention):
            note = note._replace(format=q.format, block_size=q.block_size)
    if convention.divides:
        scales = _splitting.tensor_scales(weight.name, q)
        divisors = stored[weight.parts[-1]][1]
        if (_tensor_scales.inverse(divisors) != scales).any():
            note = note._replace(tensor_scale=tuple(scales[: len(divisors)].tolist()))
    return note


def _look_alikes(headers: Headers, weights: list[Weight], stored: Set[str]) -> dict[str, Note]:
    """Notes for plain tensors that would read as an MX array, where a note can prevent that."""
    ours = {tuple(weight.parts): weight.name for weight in weights}
    found = {
        tuple(each.parts): each
        for place in _places(headers)
        for each in place.understood()
        if stored >= set(each.parts)
    }
    for first, *_ in sorted(ours.keys() - found.keys()):
        raise ValueError(
            f"tensor {first!r} would not load back as it is: the tensors beside it look like its "
            "scales. Rename those"
        )
    others = [each for parts, each in found.items() if parts not in ours]
    for each in others:
        if each.convention.is_unmistakable or each.mark.writer or each.name in ours.values():
            raise ValueError(
                f"tensor {each.parts[0]!r} would not load back as it is: with {each.parts[1]!r} "
                "beside it, it reads as part of an MX array. Rename it, or pass an MXArray"
            )
    return {each.name: Note(format=_notes.PLAIN) for each in others}


def _places(headers: Headers) -> list[Headers]:
    """A file must load both where it is written, and with no config beside it."""
    return [headers, headers._replace(configs=Configs(None))]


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
