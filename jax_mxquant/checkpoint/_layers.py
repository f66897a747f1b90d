"""Which matrices of a model `convert` quantizes, and why it leaves the others."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jax_mxquant._spec.formats import E2M1, FLOAT_DTYPES, Format
from jax_mxquant._spec.schemes import Shape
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


def nbytes(shape: Shape, format: Format) -> int:
    """The size of a converted weight in its file."""
    count = math.prod(shape)
    tensor_scales = 4 * math.prod(shape[:-2]) * format.has_tensor_scale
    return count * format.element.bits // 8 + count // format.block_size + tensor_scales


def _obstacle(name: str, type: Type, format: Format) -> str | None:
    """What keeps a tensor from being converted in any model."""
    for pattern, kind in _NOT_LINEAR.items():
        if pattern.fullmatch(layer(name)):
            return kind
    if type.dtype not in FLOAT_DTYPES:
        return f"{type.dtype} values"
    if len(type.shape) == 2 and (type.shape[-1] % format.block_size or 0 in type.shape):
        return f"rows that do not divide into blocks of {format.block_size}"
    return None


def _choice(reasons: dict[str, str | None]) -> Choice:
    left = {name: reason for name, reason in reasons.items() if reason}
    return Choice([name for name in reasons if name not in left], left)


def estimate(types: Mapping[str, Type], format: Format) -> Choice:
    """For matrices and stacks of which nothing is known but their names."""
    rows = {name: type._replace(shape=type.shape[-2:]) for name, type in types.items()}
    return _choice({name: _obstacle(name, type, format) for name, type in rows.items()})


def choose(
    types: Mapping[str, Type],
    format: Format,
    config: Mapping[str, Any],
    select: Select | None,
    skip: Select | None,
) -> Choice:
    """In a model that is not known, `select` says which layers are linear."""

    known = is_known(config)

    def reason(name: str, type: Type) -> str | None:
        if obstacle := _obstacle(name, type, format):
            return obstacle
        if len(type.shape) > 2 or not is_layer_weight(name):
            return "stacked experts, convolutions and other tensors outside linear layers"
        if (skip and skip(name)) or (select and not select(name)):
            return "not selected"
        if known and not _families.LINEAR.fullmatch(layer(name)):
            return "not known to be linear layers"
        if config.get("is_encoder_decoder") and _families.ENCODER.fullmatch(layer(name)):
            return "the encoder, which generate() runs before transformers unpacks any weight"
        if is_expert(name) and format != E2M1:
            return "experts, which transformers reads rightly only in MXFP4"
        return None

    reasons = {name: reason(name, type) for name, type in types.items() if len(type.shape) > 1}
    experts = [name for name in reasons if is_expert(name)]
    if any(reasons[name] for name in experts):
        together = "experts, of which transformers takes either all or none in MXFP4"
        reasons |= {name: reasons[name] or together for name in experts}
    return _choice(reasons)


def _model_types(config: Mapping[str, Any]) -> tuple[str, str]:
    """The model's own, and that of any language model inside it."""
    inner = config.get("text_config")
    own = config.get("model_type")
    return str(own), str(inner.get("model_type", own) if isinstance(inner, dict) else own)


def is_known(config: Mapping[str, Any]) -> bool:
    """Whether the names of this model's layers tell which of them are linear."""
    known, (own, inner) = _families.ANY_FORMAT | _families.ONLY_MXFP8, _model_types(config)
    return own in known and (inner in known or inner.endswith(("_text", "_text_model")))


def why_refused(config: Mapping[str, Any], format: Format) -> str | None:
    """No choice of layers helps here."""
    kinds = set(_model_types(config))
    if kinds & _families.CONV1D:
        return (
            "its matrices are in Conv1D modules, and only those of torch.nn.Linear can be "
            "compressed, whatever `select` or --skip choose"
        )
    if kinds & _families.MISREAD:
        return "transformers would not load its layers rightly once they are compressed"
    if kinds & _families.ONLY_MXFP8 and format.packed:
        return "transformers loads it only in the format 'mxfp8'"
    return None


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
