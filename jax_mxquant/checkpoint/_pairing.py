"""Decides from headers which tensors are MX arrays: those of which all is understood."""

import bisect
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_mxquant._spec.schemes import Shape
from jax_mxquant.checkpoint._conventions import (
    CONVENTIONS,
    Convention,
    Evidence,
    is_layer_weight,
)
from jax_mxquant.checkpoint._descriptions import Configs, Description, Marks
from jax_mxquant.checkpoint._files import Type
from jax_mxquant.checkpoint._notes import Note

# What a layer may hold beside its weight without changing the weight's values.
_HARMLESS = re.compile(
    r"(weight[._]|[kv]_)?bias|(input|output|[qkv])_(global_)?(scale|zero_point)|weight_act_per_tensor_scale"
    r"|(?!weight[._]).+\.(weight|bias)"  # of a layer inside it
)
# Format version 1 saved gpt-oss arrays beside tensors of any name, with just this metadata.
_VERSION_1_METADATA = {"format": "pt"}
_QUANTIZING_WORDS = re.compile(
    "scale|zero|idx|offset|amax|absmax|alpha|quant|swizzl|perm|shuffl|order|layout|tile",
    re.IGNORECASE,
)


class Weight(NamedTuple):
    """The tensors that load as the MX array `name`."""

    name: str
    convention: Convention
    shape: Shape | None  # None if they do not fit each other
    mark: Description = Description()

    @property
    def parts(self) -> list[str]:
        return self.convention.parts(self.name)


class Headers(NamedTuple):
    """All that is known of a checkpoint without reading its weights."""

    types: Mapping[str, Type]
    metadata: Sequence[Mapping[str, str]]  # of each shard, without our own entry
    notes: Mapping[str, Note]
    marks: Marks
    configs: Configs

    def understood(self) -> list[Weight]:
        weights = list(filter(None, map(self.candidate, self.types)))
        return [
            weight
            for weight, names in zip(weights, self.unknowns(weights), strict=True)
            if set(names) <= set(self.notes.get(weight.name, Note()).beside)
        ]

    def candidate(self, elements: str) -> Weight | None:
        """The weight whose elements these are, going by names, dtypes and shapes."""
        misfit = None
        ending = ".".join(elements.rsplit(".", 2)[-2:])
        for row, name in _readings(self.types[elements].dtype, ending):
            weight = self._read_as(row, elements.removesuffix(ending) + name)
            if weight and weight.shape is not None:
                return weight
            if row.is_unmistakable:
                misfit = misfit or weight
        return misfit

    def _read_as(self, row: Convention, name: str) -> Weight | None:
        """None if the tensors' names, their dtypes or their description speak against it."""
        parts = row.parts(name)
        if not all(part in self.types for part in parts):
            return None
        types = [self.types[part] for part in parts]
        if (row.scales and types[1].dtype not in row.scale_dtypes) or (
            row.tensor_scale and types[-1].dtype != np.float32
        ):
            return None
        description = self._describe(row, name)
        convention = description.applied_to(row)
        if convention is None or not set(description.parts) <= set(parts):
            return None
        return Weight(name, convention, convention.shape(*types), description)

    def _describe(self, row: Convention, name: str) -> Description:
        note = self.notes.get(name, Note())
        if row.evidence is Evidence.MARK:
            mark = self.marks.describe(name)
            return Description() if mark.source in note.beside else mark
        if note.format:
            return Description(note.format, note.block_size)
        return Description() if row.evidence is Evidence.TENSORS else self.configs.describe(name)

    def unknowns(self, weights: Sequence[Weight]) -> Iterator[list[str]]:
        """For each, the tensors and metadata keys that might change what its bytes mean."""
        others = sorted(self.types.keys() - {part for each in weights for part in each.parts})
        mentions = _mentions(self.metadata)
        version_1 = all(each == _VERSION_1_METADATA for each in self.metadata)
        for weight in weights:
            lenient = version_1 and weight.convention.elements == "{}_blocks"
            neighbours = [
                name
                for name, rest in _neighbours(weight.name, others)
                if name != weight.mark.source and (not lenient or _QUANTIZING_WORDS.search(rest))
            ]
            subjects = (None, weight.name, weight.name.removesuffix(".weight"), *weight.parts)
            keys = {key for subject in subjects for key in mentions.get(subject, ())}
            yield neighbours + ([] if weight.mark.writer else sorted(keys))


@functools.lru_cache(1024)
def _readings(dtype: np.dtype, ending: str) -> list[tuple[Convention, str]]:
    """The rows whose elements could have a name that ends so, each with the array's name."""
    rows = (row for row in CONVENTIONS if dtype in row.element_dtypes)
    return [(row, name) for row in rows if (name := row.array_name(ending)) is not None]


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


def _mentions(metadata: Sequence[Mapping[str, str]]) -> dict[str | None, set[str]]:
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
