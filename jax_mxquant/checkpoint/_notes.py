"""Our own entry in a file's metadata, for what the layouts have no place for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jax_mxquant._spec.formats import FLOAT_DTYPES

KEY = "jax_mxquant"
_VERSION = 2  # Files of version 1 have no such entry.


class Note(NamedTuple):
    """What `save` knew of one MX array. One that says nothing new is not written."""

    dtype: str = "bfloat16"
    beside: tuple[str, ...] = ()  # tensors and metadata keys that only look related to it


def encode(notes: Mapping[str, Note]) -> dict[str, str]:
    arrays = {name: note._asdict() for name, note in sorted(notes.items()) if note != Note()}
    return {KEY: json.dumps({"version": _VERSION, "arrays": arrays})} if arrays else {}


def decode(metadata: Mapping[str, str], path: Path | list[Path]) -> dict[str, Note]:
    if KEY not in metadata:
        return {}
    dtypes = {dtype.name: dtype.name for dtype in FLOAT_DTYPES}
    try:
        entry = json.loads(metadata[KEY])
        if (version := entry["version"]) <= _VERSION:
            return {
                name: Note(dtypes[note["dtype"]], tuple(note["beside"]))
                for name, note in entry["arrays"].items()
            }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}: its metadata entry {KEY!r} is damaged: {error!r}") from error
    raise ValueError(f"{path} has format version {version}; upgrade jax_mxquant to read it")
