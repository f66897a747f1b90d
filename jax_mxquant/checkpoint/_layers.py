"""Which matrices of a model `convert` quantizes, and why it leaves the others."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jax_mxquant._spec.formats import E2M1, FLOAT_DTYPES, Format
from jax_mxquant.checkpoint import _families
from jax_mxquant.checkpoint._conventions import is_layer_weight
from jax_mxquant.checkpoint._files import Type

Select = Callable[[str], bool]

_NOT_LINEAR = {
    _families.HEAD: "heads",
    _families.EMBEDDING: "embeddings",
    _families.ROUTER: "routers",
    _families.TOWER: "vision and audio towers",
}


class Choice(NamedTuple):
    chosen: list[str]
    left: dict[str, str]  # the reason for each other tensor of rank 2 or more


def layer(name: str) -> str:
    return name.rpartition(".")[0]


def is_expert(name: str) -> bool:
    return bool(_families.EXPERT.fullmatch(layer(name)))


def obstacle(type: Type, format: Format) -> str | None:
    """What keeps any tensor from being stored in the format."""
    if type.dtype not in FLOAT_DTYPES:
        return f"{type.dtype} values"
    if type.shape[-1] % format.block_size or 0 in type.shape:
        return f"rows that do not divide into blocks of {format.block_size}"
    return None


def choose(
    types: Mapping[str, Type],
    format: Format,
    config: Mapping[str, Any],
    select: Select | None,
    skip: Select,
) -> Choice:
    def reason(name: str, type: Type) -> str | None:
        for pattern, kind in _NOT_LINEAR.items():
            if pattern.fullmatch(layer(name)):
                return kind
        if len(type.shape) > 2 or not is_layer_weight(name):
            return "stacked experts, convolutions and other tensors outside linear layers"
        if skip(name) or (select and not select(name)):
            return "not selected"
        if (is_known(config) or not select) and not _families.LINEAR.fullmatch(layer(name)):
            return "not known to be linear layers"
        if is_expert(name) and format != E2M1:
            return "experts, which transformers reads rightly only in MXFP4"
        return obstacle(type, format)

    reasons = {name: reason(name, type) for name, type in types.items() if len(type.shape) > 1}
    experts = [name for name in reasons if is_expert(name)]
    if any(reasons[name] for name in experts):
        together = "experts, of which transformers reads either all or none quantized"
        reasons |= {name: reasons[name] or together for name in experts}
    left = {name: reason for name, reason in reasons.items() if reason}
    return Choice([name for name in reasons if name not in left], left)


def is_known(config: Mapping[str, Any]) -> bool:
    """Whether the names of this model's layers tell which of them are linear."""
    return str(config.get("model_type")) in _families.MODEL_TYPES


def fused(names: Iterable[str], types: Mapping[str, Type], format: Format) -> list[tuple[str, ...]]:
    """The matrices that are quantized together, as one."""
    sets = {leaf: each for each in _families.FUSED for leaf in each}
    groups: dict[Any, list[str]] = {}
    for name in names:
        parent, _, leaf = layer(name).rpartition(".")
        shares = format.has_tensor_scale and is_layer_weight(name) and leaf in sets
        dtype, shape = types[name]
        key = (parent, sets[leaf], dtype, shape[1]) if shares and len(shape) == 2 else name
        groups.setdefault(key, []).append(name)
    return list(map(tuple, groups.values()))
