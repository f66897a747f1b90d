"""Quantizes a model into shards, of which two at most are in memory."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_mxquant._arrays import quantization
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._spec.formats import Format
from jax_mxquant.checkpoint import _layers
from jax_mxquant.checkpoint._reading import Reader
from jax_mxquant.checkpoint._saving import FORMAT_ENTRY, save
from jax_mxquant.checkpoint._sources import Source

_SHARD_BYTES = 2**28

_Group = tuple[str, ...]  # matrices that are quantized as one, or any one tensor


class Job(NamedTuple):
    source: Source
    format: Format
    scale_rule: str | None
    chosen: set[str]
    ready: dict[str, MXArray]

    def write(self, folder: Path, advance: Callable[[int], Any]) -> list[Path]:
        """The files have no name that a loader looks for. `advance` gets counts of input bytes."""
        metadata = self.source.catalog.metadata | FORMAT_ENTRY
        reader, paths = Reader(self.source.catalog.tensors), []
        with ThreadPoolExecutor(1) as writer:
            saves: list[Future[None]] = []
            for number, groups in enumerate(self._shards()):
                tensors: dict[str, Any] = {}
                with reader:
                    for group in groups:
                        tensors |= self._tensors(reader, group)
                        advance(sum(self.source.types[name].nbytes for name in group))
                if saves:
                    saves[-1].result()
                paths.append(folder / f"{number}.shard")
                saves.append(writer.submit(_save_shard, paths[-1], tensors, metadata))
            saves[-1].result()
        return paths

    def _shards(self) -> list[list[_Group]]:
        """Each comes from one file of the source, and holds layers whole."""
        types, tensors = self.source.types, self.source.catalog.tensors
        rounded = [name for name in types if name in self.chosen and name not in self.ready]
        group_of = {name: g for g in _layers.fused(rounded, types, self.format) for name in g}
        units: dict[str, dict[_Group, None]] = {}
        for name in types:
            weight = f"{_layers.layer(name)}.weight"
            unit = group_of[weight][0] if weight in group_of else weight
            units.setdefault(unit, {})[group_of.get(name, (name,))] = None
        shards: list[list[_Group]] = []
        filled, current = 0, None
        for groups in map(list, units.values()):
            nbytes = sum(self._output_bytes(name) for group in groups for name in group)
            file = tensors[groups[0][0]].file
            if file != current or filled + nbytes > _SHARD_BYTES:
                shards.append([])
                filled, current = 0, file
            shards[-1] += groups
            filled += nbytes
        return shards

    def _output_bytes(self, name: str) -> int:
        type = self.source.types[name]
        return _layers.nbytes(type.shape, self.format) if name in self.chosen else type.nbytes

    def _tensors(self, reader: Reader, group: _Group) -> dict[str, Any]:
        name = group[0]
        if name in self.ready:
            return {name: self.ready[name]}
        if name in self.chosen:
            return dict(self._quantized(reader, group))
        return {name: reader.tensor(name)}

    def _quantized(self, reader: Reader, group: _Group) -> Iterator[tuple[str, MXArray]]:
        x, rows = reader.joined(group)
        q = quantization.quantize(jax.device_put(x), self.format.name, scale_rule=self.scale_rule)
        for name, span in zip(group, rows, strict=True):
            part = jax.tree.map(lambda leaf, span=span: np.asarray(leaf)[span], q)
            if has_nan(part):
                raise ValueError(f"{self.source.folder}: {name!r} holds NaN or infinity")
            yield name, part


def _save_shard(path: Path, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
    save(path, tensors, metadata=metadata)
    # It is on the disk. Its pages now serve the next shard, and do not crowd out the source's.
    if sys.platform == "linux":
        with contextlib.suppress(OSError), path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def has_nan(q: MXArray) -> bool:
    """Its block's scale says so. Bytes are compared, since NumPy is slow on these dtypes."""
    nan = np.array(np.nan, q.scale.dtype).view(np.uint8)
    return bool((q.scale.view(np.uint8) == nan).any())
