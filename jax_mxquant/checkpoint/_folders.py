"""Shards and indexes: which files make up a checkpoint."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from jax_mxquant.checkpoint import _files, _gguf
from jax_mxquant.checkpoint._files import Contents

_SHARD = ".safetensors"
_INDEX = ".index.json"
_NUMBERED = re.compile(r"(?P<stem>.*?)(?P<number>\d+)(?P<rest>[-_]of[-_](?P<count>\d+)\D.*)", re.I)


def scan(path: Path | list[Path]) -> list[Contents]:
    """The headers of a file, of a list of files, or of those of a folder or an index."""
    if isinstance(path, list):
        return _scan_shards(path)
    if path.is_dir():
        return _scan_folder(path)
    return _scan_index(path) if path.suffix.lower() == ".json" else [_scan_file(path)]


def other_shards(path: Path | list[Path]) -> list[Contents]:
    """The headers of the shards that belong with the given files, as far as they can be read."""
    given = path if isinstance(path, list) else [path]
    series = set(map(_series, given)) - {None}
    folders = {file.parent for file in given if _series(file)}
    found = []
    for file in (file for folder in folders for file in _visible(folder, _SHARD, _gguf.SUFFIX)):
        if file not in given and _series(file) in series:
            with contextlib.suppress(OSError, ValueError):
                found.append(_scan_file(file))
    return found


def _scan_file(path: Path) -> Contents:
    return _gguf.scan(path) if path.suffix.lower() == _gguf.SUFFIX else _files.scan(path)


def _scan_folder(folder: Path) -> list[Contents]:
    indexes, shards = _visible(folder, _SHARD + _INDEX), _visible(folder, _SHARD)
    if not indexes:
        shards = shards or _visible(folder, _gguf.SUFFIX)
        if not shards:
            raise FileNotFoundError(f"{folder} holds no {_SHARD} file, and no {_gguf.SUFFIX} file")
        for series in sorted(filter(None, set(map(_series, shards)))):
            _require_whole([shard for shard in shards if _series(shard) == series])
        return _scan_shards(shards)
    contents = _scan_index(indexes[0])
    # A file saved under the model's own name may be newer than the shards beside it.
    listed = {tensor.file.path for each in contents for tensor in each.tensors.values()}
    single = indexes[0].name.lower().removesuffix(_INDEX)
    rivals = indexes[1:] + [s for s in shards if s.name.lower() == single and s not in listed]
    if rivals:
        raise ValueError(
            f"{folder} holds both {indexes[0].name} and {rivals[0].name}; pass the one to load"
        )
    return contents


def _visible(folder: Path, *suffixes: str) -> list[Path]:
    # macOS leaves a "._" file beside each file that it copies.
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in paths if path.name.lower().endswith(suffixes))


def _series(shard: Path) -> tuple[str, str] | None:
    """What the shards of one checkpoint have in common: their name around the number."""
    match = _NUMBERED.fullmatch(shard.name.lower())
    return (match["stem"], match["rest"]) if match else None


def _require_whole(series: list[Path]) -> None:
    """With no index, only their names tell that a shard is missing."""
    matches = [match for shard in series if (match := _NUMBERED.fullmatch(shard.name))]
    numbers, name = {int(match["number"]) for match in matches}, matches[0]
    count, width = int(name["count"]), min(len(match["number"]) for match in matches)
    missing = next((number for number in range(1, count + 1) if number not in numbers), None)
    if missing is None:
        return
    shard = series[0].with_name(f"{name['stem']}{missing:0{width}}{name['rest']}")
    if missing < count or 0 not in numbers:
        raise FileNotFoundError(f"{shard} is missing: there is no such file")
    raise FileNotFoundError(
        f"{shard} may be missing. The shards are numbered from 0, and their names do not tell "
        f"whether that ends at {count - 1} or, as in gpt-oss, at {count}. If they are all there, "
        "pass a list of the files to checkpoint.load, or number them from 1"
    )


def _scan_shards(shards: Iterable[Path]) -> list[Contents]:
    contents = list(map(_scan_file, shards))
    places: dict[str, Path] = {}
    for name, tensor in (item for each in contents for item in each.tensors.items()):
        if name in places:
            raise ValueError(
                f"duplicate name {name!r}: in {places[name]} and in {tensor.file.path}"
            )
        places[name] = tensor.file.path
    return contents


def _scan_index(index: Path) -> list[Contents]:
    places = _files.read_json(index, "index").get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise ValueError(f"{index} is not a valid index: it needs a weight_map from names to files")
    for file in places.values():
        # The name is checked, not where it leads: in a Hugging Face cache, files are links.
        spelled = PureWindowsPath(file)  # which knows both kinds of separator
        if spelled.anchor or ".." in spelled.parts:
            raise ValueError(f"{index} names the shard {file!r}, which is outside its folder")
    contents = _scan_shards(sorted({index.parent / file for file in places.values()}))
    found = {name for each in contents for name in each.tensors}
    for name, file in places.items():
        if name not in found:
            raise ValueError(f"{index} lists {name!r}, which is missing from {index.parent / file}")
    return contents
