"""`load` and `inspect`: from headers to arrays."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

from jax_mxquant._arrays.array import MXArray
from jax_mxquant._spec.schemes import Shape
from jax_mxquant.checkpoint import _notes, _tensor_scales
from jax_mxquant.checkpoint._catalog import Catalog
from jax_mxquant.checkpoint._files import Version
from jax_mxquant.checkpoint._loaded import Checkpoint
from jax_mxquant.checkpoint._pairing import Weight
from jax_mxquant.checkpoint._placing import Placement
from jax_mxquant.checkpoint._reading import Reader, cut

PathLike: TypeAlias = str | os.PathLike[str]
Value: TypeAlias = MXArray | jax.Array | np.ndarray
ShardingRule: TypeAlias = Callable[[str, Shape], Sharding | None]


def load(
    path: PathLike | Sequence[PathLike],
    select: Callable[[str], bool] | None = None,
    *,
    sharding: ShardingRule | None = None,
) -> Checkpoint:
    """Reads a safetensors or GGUF file, a folder of shards, their index, or a list of files.

    Args:
      path: the file, folder, index or list.
      select: gets each name as it will be returned, and says whether to load it.
      sharding: gets each name and shape, and returns a `Sharding`, or None for the default
        device. Each process reads only the parts of its own devices.

    Returns:
      A dict that also has `.metadata`. It holds an `MXArray` for each MX weight, and every other
      tensor as it is. While x64 is off, 64-bit tensors are NumPy arrays.
    """
    require_function("select", select, "a tensor's name")
    require_function("sharding", sharding, "a tensor's name and shape")
    catalog = _catalog(path)
    return read(catalog, [n for n in catalog.entries if select is None or select(n)], sharding)


def inspect(path: PathLike | Sequence[PathLike]) -> Checkpoint:
    """What `load` would return, with `jax.ShapeDtypeStruct` leaves. It reads only headers."""
    catalog = _catalog(path)
    return _outline(catalog, list(catalog.entries))


def require_function(argument: str, value: Any, of: str) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{argument} must be None or a function of {of}; got {value!r}")


def _catalog(path: Any) -> Catalog:
    if isinstance(path, list | tuple) and path:
        return Catalog.of([Path(each) for each in path])
    if isinstance(path, str | os.PathLike):
        return Catalog.of(Path(path))
    raise TypeError(f"path must be a path, or a list of one or more files; got {path!r}")


def _outline(catalog: Catalog, names: Sequence[str]) -> Checkpoint:
    result = Checkpoint((name, catalog.outline(name)) for name in names)
    result.metadata.update(catalog.metadata)
    for name in names:
        if weight := catalog.entries[name]:
            result.remember(name, weight.convention)
            usual = weight.convention.types(result[name].shape)
            for part, type in zip(weight.parts, usual, strict=True):
                if catalog.tensors[part].type != type:
                    result.remember(part, catalog.tensors[part].type)
        elif catalog.tensors[name].type.bits == 6:
            result.remember(name, catalog.tensors[name].type)
    return result


def read(catalog: Catalog, names: Sequence[str], rule: ShardingRule | None = None) -> Checkpoint:
    """Every shape and sharding is checked before anything is read."""
    result = _outline(catalog, names)
    by_file: dict[Version, dict[str, Placement]] = {}
    for name in names:
        weight, shape = catalog.entries[name], result[name].shape
        blocks = weight.convention.blocks if weight else None
        placement = Placement.of(name, shape, rule(name, shape) if rule else None, blocks)
        by_file.setdefault(catalog.tensors[catalog.parts(name)[0]].file, {})[name] = placement
    for placements in by_file.values():
        with Reader(catalog.tensors) as reader:
            for name, placement in placements.items():
                if weight := catalog.entries[name]:
                    note = catalog.notes.get(name, _notes.Note())
                    result[name] = _array(reader, weight, note, placement, result)
                else:
                    result[name] = _plain(reader, name, result[name], placement)
    return result


def _plain(reader: Reader, name: str, outline: Any, placement: Placement) -> Value:
    # While x64 is off, JAX would cut 64-bit numbers down to 32.
    if jax.dtypes.canonicalize_dtype(outline.dtype) != outline.dtype:
        return reader.tensor(name)
    return placement.put(outline, [reader.tensor(name, region) for region in placement.regions])


def _array(
    reader: Reader, weight: Weight, note: _notes.Note, placement: Placement, result: Checkpoint
) -> MXArray:
    shape, regions = result[weight.name].shape, list(placement.regions)
    types, structure = jax.tree.flatten(result[weight.name])
    pieces = reader.weight(weight, shape, regions)
    leaves = [placement.put(types[leaf], [piece[leaf] for piece in pieces]) for leaf in (0, 1)]
    if weight.convention.format.has_tensor_scale:
        scales = np.ones(1, np.float32)
        if weight.convention.tensor_scale:
            scales = reader.tensor(weight.parts[-1])
        if weight.convention.divides:
            result.remember(weight.name, scales)
            scales = _tensor_scales.restore(scales, note.tensor_scale)
        for_matrices = scales.reshape(*shape[:-2], 1, 1) if scales.size != 1 else scales.item()
        lines = np.full(types[2].shape, for_matrices, np.float32)
        rows = [cut(lines, region[:-1]) for region in regions]
        leaves.append(placement.whole_rows(len(shape)).put(types[2], rows))
    return jax.tree.unflatten(structure, leaves)
