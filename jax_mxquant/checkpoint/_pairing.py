"""Decides from headers which tensors are MX arrays: those of which all is understood."""

import bisect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_mxquant.checkpoint._conventions import (
    CONVENTIONS,
    SCALE_DTYPES,
    Convention,
    is_layer_weight,
)
from jax_mxquant.checkpoint._files import Type
from jax_mxquant.checkpoint._notes import Note

# What a layer may hold beside its weight without changing the weight's values.
_HARMLESS = re.compile(
    r"(weight[._])?bias|(input|output|[qkv])_(global_)?(scale|zero_point)"
    r"|(?!weight[._]).+\.(weight|bias)"  # of a layer inside it
)
# Format version 1 saved gpt-oss arrays beside tensors of any name, with just this metadata.
_VERSION_1_METADATA = {"format": "pt"}
_QUANTIZING_WORDS = re.compile(
    "scale|zero|idx|offset|amax|absmax|alpha|quant|swizzl|perm|shuffl|order|layout|tile",
    re.IGNORECASE,
)


class Pair(NamedTuple):
    """The two tensors that load as the array `name`."""

    name: str
    convention: Convention

    @property
    def parts(self) -> tuple[str, str]:
        return self.name + self.convention.elements, self.name + self.convention.scales


def candidates(types: Mapping[str, Type]) -> Iterator[Pair]:
    """The tensors that have the names and dtypes of a convention."""
    for stored, type in types.items():
        for convention in CONVENTIONS:
            pair = Pair(stored.removesuffix(convention.elements), convention)
            scales = types.get(pair.parts[1])
            if (
                stored.endswith(convention.elements)
                and convention.takes_name(pair.name)
                and type.dtype == convention.format.element.storage
                and scales is not None
                and scales.dtype in SCALE_DTYPES
            ):
                yield pair


def unknowns(
    types: Mapping[str, Type], metadata: Iterable[Mapping[str, str]]
) -> dict[Pair, list[str]]:
    """For each candidate, the tensors and metadata keys that might change what its bytes mean."""
    pairs, metadata = list(candidates(types)), list(metadata)
    paired = {part for pair in pairs for part in pair.parts}
    others = sorted(types.keys() - paired)
    mentions = _mentions(metadata)
    version_1 = all(each == _VERSION_1_METADATA for each in metadata)
    found = {}
    for pair in pairs:
        lenient = version_1 and pair.convention == CONVENTIONS[0]
        neighbours = [
            name
            for name, rest in _neighbours(pair.name, others)
            if not lenient or _QUANTIZING_WORDS.search(rest)
        ]
        subjects = (None, pair.name, pair.name.removesuffix(".weight"), *pair.parts)
        keys = {key for subject in subjects for key in mentions.get(subject, ())}
        found[pair] = neighbours + sorted(keys)
    return found


def understood(
    types: Mapping[str, Type], metadata: Iterable[Mapping[str, str]], notes: Mapping[str, Note]
) -> list[Pair]:
    return [
        pair
        for pair, names in unknowns(types, metadata).items()
        if set(names) <= set(notes.get(pair.name, Note()).beside)
    ]


def _neighbours(name: str, others: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The unknown tensors that are stored for an array, each with the telling end of its name."""

    def after(prefix: str) -> list[str]:
        start, stop = (bisect.bisect_left(others, prefix + end) for end in ("", "\U0010ffff"))
        return [other.removeprefix(prefix) for other in others[start:stop]]

    if is_layer_weight(name):
        prefix = name.removesuffix("weight")
        # Outside every layer, a dotted name belongs to one of them.
        rests = [r for r in after(prefix) if prefix or "." not in r or r.startswith("weight")]
    else:
        prefix, rests = name, [rest for rest in after(name) if rest[:1] in ("_", ".")]
    for rest in rests:
        if rest != "weight" and not _HARMLESS.fullmatch(rest.lstrip("._")):
            yield prefix + rest, rest


def _mentions(metadata: Iterable[Mapping[str, str]]) -> dict[str | None, set[str]]:
    """The keys of the entries that speak of each name, and under None, of all weights."""
    found: dict[str | None, set[str]] = {}
    for key, value in (item for each in metadata for item in each.items()):
        quoted = re.findall(r'"((?:[^"\\]|\\.)*)"', value)
        subjects: list[str | None] = [key, key.rpartition(".")[0], *quoted]
        if re.search("_quantization_metadata|swizzl", key + value, re.IGNORECASE):
            subjects.append(None)
        for subject in subjects:
            found.setdefault(subject, set()).add(key)
    return found
