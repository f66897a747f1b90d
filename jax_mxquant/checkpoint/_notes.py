"""Our own entry in a file's metadata, for what the layouts have no place for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax_mxquant._spec.formats import FLOAT_DTYPES

KEY = "jax_mxquant"
PLAIN = "plain"
_VERSION = 2  # Files of version 1 have no such entry.


class Note(NamedTuple):
    """What `save` knew of one MX array. A field that says nothing new is not written."""

    dtype: str | None = None
    beside: tuple[str, ...] = ()  # tensors and metadata keys that only look related to it
    # In place of the config of the folder that it came from:
    format: str | None = None  # PLAIN if its tensors only look like an MX array
    block_size: int | None = None
    tensor_scale: tuple[float, ...] = ()  # if inverting the stored divisor gives another


def encode(notes: Mapping[str, Note]) -> dict[str, str]:
    arrays = {
        name: {field: value for field, value in note._asdict().items() if value}
        for name, note in sorted(notes.items())
        if any(note)
    }
    return {KEY: json.dumps({"version": _VERSION, "arrays": arrays})} if arrays else {}


def _note(fields: dict[str, Any]) -> Note:
    note = Note(**fields)
    return Note(
        {dtype.name: dtype.name for dtype in FLOAT_DTYPES}[note.dtype] if note.dtype else None,
        tuple(note.beside),
        note.format,
        note.block_size and int(note.block_size),
        tuple(map(float, note.tensor_scale)),
    )


def decode(metadata: Mapping[str, str], path: Path | list[Path]) -> dict[str, Note]:
    if KEY not in metadata:
        return {}
    try:
        entry = json.loads(metadata[KEY])
        if (version := entry["version"]) <= _VERSION:
            return {name: _note(fields) for name, fields in entry["arrays"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}: its metadata entry {KEY!r} is damaged: {error!r}") from error
    raise ValueError(f"{path} has format version {version}; upgrade jax_mxquant to read it")
