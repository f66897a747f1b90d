"""`convert`: a Hugging Face model folder to one in compressed-tensors, a shard at a time."""

import contextlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jax_mxquant import _terminal
from jax_mxquant._arrays import arguments
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._spec.formats import Format, FormatLike, as_format
from jax_mxquant.checkpoint import _config, _drafts, _files, _sources
from jax_mxquant.checkpoint._layers import Choice, Select
from jax_mxquant.checkpoint._loading import PathLike, require_function
from jax_mxquant.checkpoint._sources import Source
from jax_mxquant.checkpoint._streaming import Job, has_nan


def convert(
    source: PathLike,
    target: PathLike,
    format: FormatLike = "mxfp4",
    *,
    select: Select | None = None,
    scale_rule: str | None = None,
    weights: Mapping[str, MXArray] | None = None,
) -> None:
    """Quantizes a model's linear layers, and prints which matrices it left, and why.

    Args:
      source: a Hugging Face model folder, with `config.json` and safetensors files.
      target: the folder to make. It appears only once it is whole.
      format: "mxfp4", "mxfp8" or "nvfp4".
      select: gets the name of each weight that may be a linear layer's, and says whether to
        quantize it. In a model of an unknown type, it also vouches that it is one.
      scale_rule: as for `quantize`. The default is "even" for MXFP4 and "rceil" for MXFP8.
      weights: ready-made arrays by name, such as GPTQ's, to use in place of rounding.
    """
    require_function("select", select, "a tensor's name")
    known = as_target_format(format)
    run(Source.of(Path(source)), Path(target), known, select, None, scale_rule, weights)


def as_target_format(format: FormatLike) -> Format:
    with contextlib.suppress(ValueError):  # Its message would not name these as users do.
        return as_format(format, allowed=tuple(_config.FORMAT_NAMES))
    raise ValueError(f"format must be one of 'mxfp4', 'mxfp8', 'nvfp4'; got {format!r}")


def run(
    source: Source,
    target: Path,
    format: Format,
    select: Select | None,
    skip: Select | None,
    scale_rule: str | None = None,
    weights: Mapping[str, MXArray] | None = None,
) -> None:
    """Unlike `select`, `skip` vouches for nothing."""
    scale_rule = arguments.as_weight_scale_rule(scale_rule, format)
    folder = source.folder
    if folder.resolve() in (target.resolve(), *target.resolve().parents):
        raise ValueError(f"target must lie outside the source {folder}; got {target}")
    choice = source.choose(format, select, skip)
    ready = _checked({} if weights is None else weights, source, choice, format)
    job = Job(source, format, scale_rule, set(choice.chosen), ready)
    config = _config.converted(source.config, choice, format)
    copied, omitted = source.other_files()
    before = sum(type.nbytes for type in source.types.values())

    with _drafts.new_folder(target) as draft, _terminal.progress_in_bytes(before) as bar:
        for file in copied:
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / file, draft / file)
        after = _finish(job.write(draft, bar.update), config)

    print(
        f"{_terminal.printable(target)}: {len(choice.chosen)} matrices in "
        f"{_config.FORMAT_NAMES[format]}, {_terminal.size(before)} to {_terminal.size(after)}"
    )
    if any(source.types[name].dtype != jnp.bfloat16 for name in choice.chosen):
        print("Its config says bfloat16, the only dtype in which transformers runs these formats.")
    copies = dict.fromkeys(map(str, omitted), "other copies of the weights, not copied")
    reasons = choice.left | copies
    if reasons:
        print("Left as they are:", *_terminal.by_reason(reasons), sep="\n")


def _checked(weights: Any, source: Source, choice: Choice, format: Format) -> dict[str, MXArray]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to MXArrays; got {type(weights).__name__}")
    chosen = set(choice.chosen)
    for name, q in weights.items():
        if not isinstance(q, MXArray):
            raise TypeError(
                f"weights must map names to MXArrays; got {type(q).__name__} for {name!r}"
            )
        if name not in chosen:
            why = choice.left.get(name, "no such matrix")
            raise ValueError(
                f"weights may hold only matrices that are converted, such as "
                f"{choice.chosen[0]!r}; got {name!r} ({why})"
            )
        shape = source.types[name].shape
        if (q.format, q.shape, q.axis, q.block_size) != (format.name, shape, -1, format.block_size):
            raise ValueError(
                f"weights[{name!r}] must be {format} of shape {shape}, in blocks of "
                f"{format.block_size} along the last axis; got {q!r}"
            )
        if has_nan(q):
            raise ValueError(f"weights[{name!r}] must be finite; got a block of NaN")
    return dict(weights)


def _finish(drafts: list[Path], config: dict[str, Any]) -> int:
    """Names the shards, and writes their index and the config. Returns the tensors' size."""
    places, total = {}, 0
    for number, draft in enumerate(drafts, 1):
        name = f"model-{number:05}-of-{len(drafts):05}.safetensors"
        path = draft.rename(draft.with_name(name if len(drafts) > 1 else _sources.WEIGHTS))
        for stored, tensor in _files.scan(path).tensors.items():
            places[stored] = path.name
            total += tensor.type.nbytes
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
    for name, content in ((_sources.INDEX, index), (_sources.CONFIG, config)):
        with _drafts.replacing(drafts[0].with_name(name)) as stream:
            stream.write(json.dumps(content, indent=2).encode() + b"\n")
    return total
