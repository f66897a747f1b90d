"""Safetensors files, shards and indexes: which tensors they hold, and their bytes."""

import json
import math
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_mxquant import layout
from jax_mxquant.scheme import Shape

try:
    import safetensors
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'checkpoints need safetensors: run `pip install ".[checkpoint]"` in a checkout of '
        "jax_mxquant, or `pip install safetensors`"
    ) from error

_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
}
_PACKED_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}
_LONGEST_HEADER = 10**8  # the format's own limit
_ALIGNMENT = 64  # JAX takes over a host buffer with this alignment, instead of copying it.


class Tensor(NamedTuple):
    """A tensor in a file."""

    file: Path
    dtype: np.dtype
    shape: Shape
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return (
            math.prod(self.shape) * _PACKED_BITS.get(self.dtype.name, 8 * self.dtype.itemsize) // 8
        )

    def read(self) -> np.ndarray:
        memory = np.empty(self.nbytes + _ALIGNMENT, np.uint8)
        raw = memory[-memory.ctypes.data % _ALIGNMENT :][: self.nbytes]
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(raw.data) != self.nbytes:
                raise ValueError(f"{self.file} was cut short while it was being read")
        bits = _PACKED_BITS.get(self.dtype.name)
        if bits == 6:  # The format does not say in which order these bits lie.
            return raw
        if bits == 4:
            raw = layout.unpack(raw)
        return raw.view(self.dtype).reshape(self.shape)


def scan(path: Path) -> dict[str, Tensor]:
    """The tensors of a file, a folder or an index. Only headers are read."""
    if path.is_dir():
        return _scan_folder(path)
    return _scan_index(path) if path.suffix.lower() == ".json" else _scan_file(path)


def _scan_folder(folder: Path) -> dict[str, Tensor]:
    indexes = _visible(folder, "*.safetensors.index.json")
    if not indexes:
        return _merge(_shards_in(folder))
    tensors, rivals = _scan_index(indexes[0]), indexes[1:]
    # A file saved under the model's own name may be newer than the shards beside it.
    single = folder / indexes[0].name.removesuffix(".index.json")
    if single.exists() and all(tensor.file != single for tensor in tensors.values()):
        rivals.append(single)
    if rivals:
        raise ValueError(
            f"{folder} holds both {indexes[0].name} and {rivals[0].name}; pass the one to load"
        )
    return tensors


def _visible(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a "._" file beside each file that it copies.
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _shards_in(folder: Path) -> list[Path]:
    shards = set(_visible(folder, "*.safetensors"))
    if not shards:
        raise FileNotFoundError(f"{folder} holds no .safetensors file")
    # With no index, only their names tell that a shard is missing.
    for shard in list(shards):
        if match := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", shard.name):
            first = 0 if (folder / f"{match[1]}00000{match[3]}").exists() else 1
            numbers = range(1, int(match[4]) + first)
            shards.update(folder / f"{match[1]}{number:05}{match[3]}" for number in numbers)
    return sorted(shards)


def _merge(shards: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        for name, tensor in _scan_file(shard).items():
            if name in tensors:
                raise ValueError(f"duplicate name {name!r}: in {tensors[name].file} and in {shard}")
            tensors[name] = tensor
    return tensors


def _scan_index(index: Path) -> dict[str, Tensor]:
    _require_content(index)
    try:
        content = json.loads(index.read_bytes(), object_pairs_hook=_without_duplicates)
    except ValueError as error:
        raise ValueError(f"{index} is not a valid index: {error}") from error
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise ValueError(f"{index} is not a valid index: it needs a weight_map from names to files")
    for file in places.values():
        # The name is checked, not where it leads: in a Hugging Face cache, files are links.
        spelled = PureWindowsPath(file)  # which knows both kinds of separator
        if spelled.anchor or ".." in spelled.parts:
            raise ValueError(f"{index} names the shard {file!r}, which is outside its folder")
    tensors = _merge(sorted({index.parent / file for file in places.values()}))
    for name, file in places.items():
        if name not in tensors:
            raise ValueError(f"{index} lists {name!r}, which is missing from {index.parent / file}")
    return tensors


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"duplicate name {name!r}")
    return dict(pairs)


def _require_content(file: Path) -> None:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing: there is no such file")
    with file.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(f"{file} is a Git LFS pointer, not the data; run `git lfs pull`")


def _require_unique_names(file: Path) -> None:
    """The library keeps the last of two tensors with one name. Other faults are left to it."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = stream.read(length) if length <= _LONGEST_HEADER else b""
    try:
        json.loads(header, object_pairs_hook=_without_duplicates)
    except (json.JSONDecodeError, UnicodeDecodeError):
        pass
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _scan_file(file: Path) -> dict[str, Tensor]:
    _require_content(file)
    _require_unique_names(file)
    tensors = {}
    try:
        with safetensors.safe_open(file, "numpy") as header:
            # The library has checked that the tensors fill the file to its end, with no gap.
            # That gives their offsets, and with them the dtypes that it cannot hand to NumPy.
            end = file.stat().st_size
            for name in reversed(header.offset_keys()):
                info = header.get_slice(name)
                if info.get_dtype() not in _DTYPES:
                    raise ValueError(f"{file}: {name!r} has the unknown dtype {info.get_dtype()}")
                tensor = Tensor(file, jnp.dtype(_DTYPES[info.get_dtype()]), tuple(info.get_shape()))
                end -= tensor.nbytes
                tensors[name] = tensor._replace(offset=end)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated, or not a safetensors file: {error}") from error
    return dict(reversed(tensors.items()))


def check_storable(name: str, array: Any) -> None:
    dtype, shape = array.dtype, array.shape
    bits = _PACKED_BITS.get(dtype.name)
    if dtype.name not in _DTYPES.values() or bits == 6 or (bits == 4 and (shape or (1,))[-1] % 2):
        raise ValueError(f"tensor {name!r}: safetensors cannot hold {dtype} of shape {shape}")


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    """Replaces the file in one step, once the new content is on the disk."""
    buffers, specs = [], {}
    for name, array in arrays.items():
        dtype = array.dtype.name
        buffer = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        if dtype in _PACKED_BITS:
            codes = buffer.view(np.uint8)
            buffer, dtype = layout.pack(codes[..., 0::2], codes[..., 1::2]), f"{dtype}_x2"
        buffers.append(buffer)  # The specs hold only addresses.
        specs[name] = safetensors.TensorSpec(
            dtype=dtype, shape=buffer.shape, data_ptr=buffer.ctypes.data, data_len=buffer.nbytes
        )
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
        try:
            safetensors.serialize_file(specs, draft, {"format": "pt"})  # transformers asks for it
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error
        with draft.open("rb+") as stream:
            os.fsync(stream.fileno())
        ordinary.touch()  # The library makes its file private, whatever the umask.
        shutil.copymode(path if path.exists() else ordinary, draft)
        draft.replace(path)
