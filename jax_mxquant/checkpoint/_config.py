"""The `quantization_config` that tells transformers and servers which layers are compressed."""

import re
from collections.abc import Iterable
from typing import Any

from jax_mxquant._spec.formats import E2M1, E4M3FN, NVFP4, Format
from jax_mxquant.checkpoint._layers import Choice, is_expert, layer
from jax_mxquant.checkpoint._sources import NAMED_WEIGHTS

FORMAT_NAMES = {
    E2M1: "mxfp4-pack-quantized",
    E4M3FN: "mxfp8-quantized",
    NVFP4: "nvfp4-pack-quantized",
}


def converted(config: dict[str, Any], choice: Choice, format: Format) -> dict[str, Any]:
    quantization = _quantization_config(choice, format)
    config = {key: value for key, value in config.items() if key != NAMED_WEIGHTS}
    return _in_bfloat16(config) | {"dtype": "bfloat16", "quantization_config": quantization}


def _in_bfloat16(config: dict[str, Any]) -> dict[str, Any]:
    """compressed-tensors unpacks to bfloat16, so a model in any other dtype would not run."""
    result = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and str(value).startswith("float"):
            result[key] = "bfloat16"
        elif key.endswith("_config") and isinstance(value, dict):
            result[key] = _in_bfloat16(value)
    return result


def _quantization_config(choice: Choice, format: Format) -> dict[str, Any]:
    """Layers are named by their ends, since a loader may add a prefix or take one away.

    The target "Linear" would take in layers that the files lack, such as a new or a tied head.
    """
    chosen = [layer(name) for name in choice.chosen]
    targets = sorted(set(map(_target, chosen)))
    groups = [_group(targets, format)]
    if format.packed and any(map(is_expert, choice.left)):
        # transformers unpacks experts by the first group whose targets spell that word, and only
        # under FP8 does it take dense ones. So such a group comes first, and matches no layer.
        others = [target.replace("experts", "expert[s]") for target in targets]
        groups = [_group(["re:(?!)experts"], E4M3FN), _group(others, format)]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": FORMAT_NAMES[format],
        "ignore": _ignore((layer(name) for name in choice.left), chosen),
        "config_groups": {f"group_{number}": each for number, each in enumerate(groups)},
    }


def _group(targets: list[str], format: Format) -> dict[str, Any]:
    weights = {
        "num_bits": format.element.bits,
        "type": "float",
        "strategy": "tensor_group" if format.has_tensor_scale else "group",
        "group_size": format.block_size,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.float8_e4m3fn" if format.has_tensor_scale else "torch.uint8",
    }
    return {"targets": targets, "format": FORMAT_NAMES[format], "weights": weights}


def _endings(name: str) -> list[str]:
    """From the shortest that has the whole numbered stack, to the name itself."""
    parts = name.split(".")
    first_number = next((index for index, part in enumerate(parts) if part.isdigit()), 2)
    return [
        ".".join(parts[start:])
        for start in range(max(first_number - 1, 0), -1, -1)
        if parts[start:]
    ]


def _pattern(ending: str) -> str:
    return rf"re:(.*\.)?{re.escape(ending)}$"


def _target(name: str) -> str:
    return re.sub(r"(?<=\\\.)\d+(?=\\\.)", r"\\d+", _pattern(_endings(name)[0]))


def _ignore(left: Iterable[str], chosen: list[str]) -> list[str]:
    """Each by its name. Those that a target takes in also by an ending that tells them apart."""
    targets = re.compile("|".join({_target(name).removeprefix("re:") for name in chosen}))
    taken = {ending for name in chosen for ending in _endings(name)}
    entries = ["lm_head"]
    for name in filter(None, left):
        if is_expert(f"{name}.weight"):
            entries.append(_target(name))
            continue
        entries.append(name)
        if targets.match(name):
            entries += [_pattern(each) for each in _endings(name) if each not in taken][:1]
    return list(dict.fromkeys(entries))
