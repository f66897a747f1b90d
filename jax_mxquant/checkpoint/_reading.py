"""Reads a tensor or an MX array, or just a region of one, into host memory."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jax_mxquant._numerics import packing
from jax_mxquant._spec.encodings import Stored
from jax_mxquant._spec.schemes import Blocks, Shape
from jax_mxquant.checkpoint import _packings
from jax_mxquant.checkpoint._files import Tensor, Type, Version
from jax_mxquant.checkpoint._pairing import Weight

Region = tuple[range, ...]

_ALIGNMENT = 64  # JAX takes over a host buffer with this alignment, instead of copying it.


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def _empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes].view(dtype).reshape(shape)


def loaded_type(stored: Type) -> Type:
    """The format does not say in which order the bits of F6 lie, so those stay bytes."""
    return Type(np.dtype(np.uint8), (stored.nbytes,)) if stored.bits == 6 else stored


def cut(array: np.ndarray, region: Region) -> np.ndarray:
    return array[tuple(slice(each.start, each.stop) for each in region) or ...]


def _covering(elements: range, length: int, width: int = 1) -> range:
    """The units of `length` that hold these elements, each counted as `width`."""
    return range(elements.start // length * width, -(-elements.stop // length) * width)


def _in_blocks(region: Region, blocks: Blocks) -> Region:
    numbered = enumerate(region, -len(region))
    return tuple(_covering(each, blocks.granule(axis)) for axis, each in numbered)


class Reader(contextlib.ExitStack):
    """Keeps files open. What is read inside is of the scanned versions, or an error follows."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self._streams: dict[Version, Any] = {}
        self._scratch = np.empty(0, np.uint8)

    def __enter__(self) -> Self:
        self._streams.clear()  # It may be used again, and keeps its memory.
        return self

    def tensor(self, name: str, region: Region | None = None) -> np.ndarray:
        type = loaded_type(self._tensors[name].type)
        region = whole(type.shape) if region is None else region
        if type.bits == 4:  # A row may start inside a byte.
            codes = packing.unpack(self._bytes(name, (type.nbytes,)))
            return cut(codes.view(type.dtype).reshape(type.shape), region)
        return self._into(_empty(tuple(map(len, region)), type.dtype), name, type.shape, region)

    def joined(self, names: Sequence[str]) -> tuple[np.ndarray, list[slice]]:
        """Tensors of one dtype, joined along their first axis, and where each one lies.

        The next call overwrites them, since fresh memory costs more than the reading does.
        """
        types = [self._tensors[name].type for name in names]
        ends = list(itertools.accumulate((type.shape[0] for type in types), initial=0))
        nbytes = sum(type.nbytes for type in types)
        if self._scratch.size < nbytes:
            self._scratch = _empty((nbytes,), self._scratch.dtype)
        out = self._scratch[:nbytes].view(types[0].dtype).reshape(-1, *types[0].shape[1:])
        spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        for name, type, span in zip(names, types, spans, strict=True):
            self._into(out[span], name, type.shape, whole(type.shape))
        return out, spans

    def _into(self, out: np.ndarray, name: str, shape: Shape, region: Region) -> np.ndarray:
        """Fills `out` with a region of the tensor, whose bytes are taken to have this shape."""
        _, file, offset = self._tensors[name]
        if not out.size:
            return out
        if file not in self._streams:
            self._streams[file] = self.enter_context(file.reopened())
        stream = self._streams[file]
        first, last = (
            sum(each[end] * math.prod(shape[axis + 1 :]) for axis, each in enumerate(region))
            for end in (0, -1)
        )
        if last - first + 1 == out.size:
            stream.seek(offset + first * out.itemsize)
            if stream.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
                raise OSError(f"{file.path} was cut short while it was being read")
        else:  # A call for each row would be slow, and a map touches only the pages that it needs.
            out[...] = cut(np.memmap(stream, out.dtype, "r", offset, shape), region)
        return out

    def _bytes(self, name: str, shape: Shape, region: Region | None = None) -> np.ndarray:
        region = region or whole(shape)
        return self._into(_empty(tuple(map(len, region)), np.dtype(np.uint8)), name, shape, region)

    def weight(self, weight: Weight, shape: Shape, regions: list[Region]) -> list[Stored]:
        """Elements and scale bytes for each region. None of those may cut a block."""
        convention, parts = weight.convention, weight.parts
        format, blocks, unit = convention.format, convention.blocks, convention.packing
        byte_shape = (*shape[:-1], shape[-1] // unit.length * unit.nbytes)
        scale_shape = blocks.scale_shape(shape)
        if convention.swizzle:  # These are spread over their tensor, and small.
            stored = self._bytes(parts[1], (self._tensors[parts[1]].type.nbytes,))
            scales = _packings.unswizzle(stored, convention.swizzled_as(shape)).reshape(scale_shape)
        results = []
        for region in regions:
            *rows, columns = region
            units = _covering(columns, unit.length, unit.nbytes)
            raw = self._bytes(parts[0], byte_shape, (*rows, units))
            # A unit may hold several blocks, so the columns may start inside the first one.
            start, all_rows = columns.start % unit.length, whole(raw.shape[:-1])
            inside = range(start, start + len(columns))
            data = cut(unit.decode(raw), (*all_rows, _covering(inside, 1 + format.packed)))
            if unit.scales:
                scale = cut(unit.scales(raw), _in_blocks((*all_rows, inside), blocks))
            elif convention.swizzle:
                scale = cut(scales, _in_blocks(region, blocks))
            else:
                scale = self._bytes(parts[1], scale_shape, _in_blocks(region, blocks))
            results.append(Stored(data.view(format.element.storage), scale))
        return results
