"""`load`: from headers to arrays."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jax_mxquant._arrays.array import MXArray
from jax_mxquant.checkpoint import _files, _folders, _notes, _pairing
from jax_mxquant.checkpoint._loaded import Checkpoint
from jax_mxquant.checkpoint._pairing import Pair

PathLike: TypeAlias = str | os.PathLike[str]
Value: TypeAlias = MXArray | jax.Array | np.ndarray


class Catalog(NamedTuple):
    """What the headers of a checkpoint say."""

    tensors: dict[str, _files.Tensor]
    entries: dict[str, Pair | None]  # by the name that each loads under; None is a plain tensor
    metadata: dict[str, str]
    notes: dict[str, _notes.Note]

    @classmethod
    def of(cls, path: Path | list[Path]) -> "Catalog":
        shards = _folders.scan(path)
        # A second scale may lie in a shard that was not asked for.
        whole = shards + _folders.other_shards(path)
        ours = {n: note for s in whole for n, note in _notes.decode(s.metadata, path).items()}
        theirs = [{k: v for k, v in s.metadata.items() if k != _notes.KEY} for s in whole]
        types = {name: each.type for s in whole[::-1] for name, each in s.tensors.items()}
        tensors = {name: each for shard in shards for name, each in shard.tensors.items()}
        pairs = {
            part: pair
            for pair in _pairing.understood(types, theirs, ours)
            if tensors.keys() >= set(pair.parts)
            for part in pair.parts
        }
        entries: dict[str, Pair | None] = {}
        for stored, tensor in tensors.items():
            pair = pairs.get(stored)
            name = pair.name if pair else stored
            if entries.setdefault(name, pair) != pair:
                raise ValueError(
                    f"{tensor.file.path}: duplicate name {name!r}: {stored!r} and another tensor "
                    "would both load under it"
                )
        metadata = {k: v for each in theirs[: len(shards)][::-1] for k, v in each.items()}
        return cls(tensors, entries, metadata, ours)

    def parts(self, name: str) -> Sequence[str]:
        """The stored tensors behind an entry."""
        pair = self.entries[name]
        return pair.parts if pair else [name]

    def read(self, names: Sequence[str]) -> Checkpoint:
        pairs = {name: pair for name in names if (pair := self.entries[name])}
        for pair in pairs.values():
            self._require_fit(pair)
        arrays = _files.read(self.tensors, (part for name in names for part in self.parts(name)))
        result = Checkpoint()
        result.metadata.update(self.metadata)
        for name in names:
            last = self.parts(name)[-1]
            type = self.tensors[last].type
            if type.bits == 6 or (name in pairs and type.dtype != np.uint8):
                result.remember(last, type)
            if name in pairs:
                result.remember(name, pairs[name].convention)
                result[name] = self._array(pairs[name], *map(arrays.pop, pairs[name].parts))
            else:
                result[name] = _plain(arrays.pop(name))
        return result

    def _require_fit(self, pair: Pair) -> None:
        elements, scales = (self.tensors[part] for part in pair.parts)
        shape = scales.type.shape
        if not shape or elements.type.shape != pair.convention.elements_shape(shape):
            paths = " and ".join(sorted({str(elements.file.path), str(scales.file.path)}))
            raise ValueError(
                f"{paths}: the scales of {pair.name!r}, of shape {shape}, do not fit its "
                f"{pair.convention.format} elements, of shape {elements.type.shape}, in blocks of "
                "32. To load the rest, leave it out with `select`"
            )

    def _array(self, pair: Pair, elements: np.ndarray, scales: np.ndarray) -> MXArray:
        stored = pair.convention._replace(axis_per_block=False).elements_shape(scales.shape)
        data, scale = jax.device_put((elements.reshape(stored), scales.view(np.uint8)))
        dtype = self.notes.get(pair.name, _notes.Note()).dtype
        return MXArray(data, scale, pair.convention.format.name, dtype=dtype)


def _plain(array: np.ndarray) -> Value:
    # While x64 is off, JAX would cut 64-bit numbers down to 32.
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if fits else array


def load(
    path: PathLike | Sequence[PathLike], select: Callable[[str], bool] | None = None
) -> Checkpoint:
    """Reads a safetensors file, a folder of shards, their index, or a list of files.

    Args:
      path: the file, folder, index or list.
      select: gets each name as it will be returned, and says whether to load it.

    Returns:
      A dict that also has `.metadata`. It holds an `MXArray` for each MX tensor, named NAME
      (gpt-oss) or LAYER.weight (compressed-tensors), and every other tensor as it is. While x64 is
      off, 64-bit tensors are NumPy arrays.
    """
    if select is not None and not callable(select):
        raise TypeError(f"select must be None or a function of a tensor's name; got {select!r}")
    if isinstance(path, list | tuple) and path:
        catalog = Catalog.of([Path(each) for each in path])
    elif isinstance(path, str | os.PathLike):
        catalog = Catalog.of(Path(path))
    else:
        raise TypeError(f"path must be a path, or a list of one or more files; got {path!r}")
    return catalog.read([name for name in catalog.entries if select is None or select(name)])
