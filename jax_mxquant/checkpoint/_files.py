"""One safetensors file: which tensors it holds and where, and how one is written."""

import contextlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_mxquant._numerics import packing
from jax_mxquant._spec.schemes import Shape
from jax_mxquant.checkpoint import _drafts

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
_CODES = {name: code for code, name in _DTYPES.items()}
_PACKED_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}
_LONGEST_HEADER = 10**8  # the format's own limit


class Type(NamedTuple):
    """What a header says of a tensor."""

    dtype: np.dtype
    shape: Shape

    @property
    def bits(self) -> int:
        return _PACKED_BITS.get(self.dtype.name, 8 * self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


class Version(NamedTuple):
    """A file as it was when its header was read."""

    path: Path
    stamp: tuple[int, ...]
    header: bytes  # A time stamp is coarser than two quick saves.

    @classmethod
    def of(cls, path: Path, stream: BinaryIO) -> "Version":
        status = os.fstat(stream.fileno())
        stream.seek(0)
        length = int.from_bytes(stream.read(8), "little")
        header = stream.read(length) if length <= _LONGEST_HEADER else b""
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns), header)

    @classmethod
    @contextlib.contextmanager
    def during(cls, path: Path) -> Iterator["Version"]:
        """The version that a library, which opens the path by itself, reads inside."""
        with path.open("rb") as held:  # While it is open, no new file can take over its inode.
            version = cls.of(path, held)
            try:
                yield version
            finally:
                with path.open("rb") as latest:
                    version.require_unchanged(latest)

    @contextlib.contextmanager
    def reopened(self) -> Iterator[BinaryIO]:
        """What is read inside is of this version, or an error follows."""
        with self.path.open("rb") as stream:
            try:
                yield stream
            finally:
                self.require_unchanged(stream)

    def require_unchanged(self, stream: BinaryIO) -> None:
        if Version.of(self.path, stream) != self:
            raise OSError(f"{self.path} was changed while it was being read; load it again")


class Tensor(NamedTuple):
    """A tensor in a file."""

    type: Type
    file: Version
    offset: int


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    formats: Mapping[str, str] = {}  # of the tensors whose type is an MX format, as in GGUF


def require_content(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: there is no such file")
    with path.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A hook for `json.loads`, which would keep the last of two entries with one name."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"duplicate name {name!r}")
    return dict(pairs)


def read_json(path: Path, what: str = "config") -> dict[str, Any]:
    require_content(path)
    # Tools that read a config take the last of two entries, but in an index they are a fault.
    hook = _without_duplicates if what == "index" else None
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=hook)
    except ValueError as error:
        raise ValueError(f"{path} is not a valid {what}: {error}") from error
    return content if isinstance(content, dict) else {}


def scan(path: Path) -> Contents:
    """Reads the header alone."""
    require_content(path)
    with Version.during(path) as version:
        try:
            with safetensors.safe_open(path, "numpy") as header:
                metadata = header.metadata() or {}
                slices = {name: header.get_slice(name) for name in header.offset_keys()}
                listed = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
            # The library keeps the last of two tensors with one name.
            if version.header.count(b'"data_offsets"') != len(listed):
                json.loads(version.header, object_pairs_hook=_without_duplicates)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, or not a safetensors file: {error}") from error
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    # The library has checked that the tensors follow each other with no gap. That gives their
    # offsets, and with them the dtypes that it cannot hand to NumPy.
    tensors, offset = {}, 8 + len(version.header)
    for name, (code, shape) in listed.items():
        if code not in _DTYPES:
            raise ValueError(f"{path}: {name!r} has the unknown dtype {code}")
        tensors[name] = Tensor(Type(jnp.dtype(_DTYPES[code]), shape), version, offset)
        offset += tensors[name].type.nbytes
    return Contents(tensors, metadata)


def type_of(name: str, array: Any, loaded_as: Type | None = None) -> Type:
    """The type under which an array is stored. F6 loads as bytes, and gets its old type back."""
    dtype, shape = array.dtype, tuple(array.shape)
    if loaded_as and loaded_as.bits == 6 and (dtype, shape) == (np.uint8, (loaded_as.nbytes,)):
        return loaded_as
    bits = _PACKED_BITS.get(dtype.name)
    if dtype.name not in _CODES or bits == 6 or (bits == 4 and math.prod(shape) % 2):
        raise ValueError(f"tensor {name!r}: safetensors cannot hold {dtype} of shape {shape}")
    return Type(jnp.dtype(dtype.name), shape)


def write(path: Path, tensors: Mapping[str, tuple[Type, Any]], metadata: dict[str, str]) -> None:
    """Writes one array at a time. The library has no F6, and would need all of them at once."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    # With the widest dtypes first, each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1][0].bits, item[0]))
    end = 0
    for name, (type, _) in ordered:
        start, end = end, end + type.nbytes
        header[name] = {
            "dtype": _CODES[type.dtype.name],
            "shape": type.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(f"names and metadata must fit in {_LONGEST_HEADER} bytes; got {len(text)}")
    with _drafts.replacing(path) as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, (type, array) in ordered:
            raw = np.asarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8)
            in_nibbles = raw.size != type.nbytes
            stream.write((packing.pack(raw[0::2], raw[1::2]) if in_nibbles else raw).data)
