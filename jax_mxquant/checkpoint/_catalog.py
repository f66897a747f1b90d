"""What the headers of a checkpoint say: which arrays it holds, and in which tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jax_mxquant._arrays import array
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._spec.encodings import Encoding, stored_types
from jax_mxquant.checkpoint import _files, _folders, _notes, _reading
from jax_mxquant.checkpoint._descriptions import Configs, Description, Marks
from jax_mxquant.checkpoint._pairing import Headers, Weight


class Catalog(NamedTuple):
    tensors: dict[str, _files.Tensor]
    entries: dict[str, Weight | None]  # by the name that each loads under; None is a plain tensor
    metadata: dict[str, str]
    notes: dict[str, _notes.Note]

    @classmethod
    def of(cls, path: Path | list[Path]) -> "Catalog":
        shards = _folders.scan(path)
        # A second scale may lie in a shard that was not asked for.
        whole = shards + _folders.other_shards(path)
        ours = {n: note for s in whole for n, note in _notes.decode(s.metadata, path).items()}
        theirs = [{k: v for k, v in s.metadata.items() if k != _notes.KEY} for s in whole]
        everything = {name: each for s in whole[::-1] for name, each in s.tensors.items()}
        tensors = {name: each for shard in shards for name, each in shard.tensors.items()}
        typed = {
            name: Description(format, writer="GGUF")
            for shard in shards
            for name, format in shard.formats.items()
        }
        first = path[0] if isinstance(path, list) else path
        with _reading.Reader(everything) as reader:

            def marker(name: str) -> bytes | None:
                is_marker = name in everything and everything[name].type.dtype == np.uint8
                return reader.tensor(name).tobytes() if is_marker else None

            types = {name: each.type for name, each in everything.items()}
            configs = Configs(first if first.is_dir() else first.parent)
            found = Headers(types, theirs, ours, Marks(theirs, marker, typed), configs).understood()
        weights = {
            p: each for each in found if tensors.keys() >= set(each.parts) for p in each.parts
        }
        entries: dict[str, Weight | None] = {}
        for stored, tensor in tensors.items():
            weight = weights.get(stored)
            name = weight.name if weight else stored
            if entries.setdefault(name, weight) != weight:
                raise ValueError(
                    f"{tensor.file.path}: duplicate name {name!r}: {stored!r} and another tensor "
                    "would both load under it"
                )
        metadata = {k: v for each in theirs[: len(shards)][::-1] for k, v in each.items()}
        return cls(tensors, entries, metadata, ours)

    def parts(self, name: str) -> Sequence[str]:
        """The stored tensors behind an entry."""
        weight = self.entries[name]
        return weight.parts if weight else [name]

    def nbytes(self, name: str) -> int:
        return sum(self.tensors[part].type.nbytes for part in self.parts(name))

    def outline(self, name: str) -> MXArray | jax.ShapeDtypeStruct:
        """What the entry loads as, with no values."""
        weight = self.entries[name]
        if weight is None:
            dtype, shape = _reading.loaded_type(self.tensors[name].type)
            return jax.ShapeDtypeStruct(shape, dtype)
        format, blocks = weight.convention.format, weight.convention.blocks
        if weight.shape is None:
            elements, scales, *_ = parts = [self.tensors[part] for part in weight.parts]
            paths = " and ".join(sorted({str(part.file.path) for part in parts}))
            raise ValueError(
                f"{paths}: the scales of {name!r}, of shape {scales.type.shape}, do not fit its "
                f"{format} elements, of shape {elements.type.shape}, in blocks of {blocks.size}. "
                "To load the rest, leave it out with `select`"
            )
        dtype = np.dtype(self.notes.get(name, _notes.Note()).dtype or weight.mark.dtype)
        encoding = Encoding.of(format, blocks, dtype, weight.shape)
        return array.assemble(stored_types(weight.shape, format, blocks), encoding)
