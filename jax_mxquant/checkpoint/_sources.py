"""A Hugging Face model folder that is to be converted."""

import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from jax_mxquant import _terminal
from jax_mxquant._spec.formats import Format
from jax_mxquant.checkpoint import _files, _gguf, _layers
from jax_mxquant.checkpoint._catalog import Catalog
from jax_mxquant.checkpoint._files import Type
from jax_mxquant.checkpoint._layers import Choice, Select

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
NAMED_WEIGHTS = "transformers_weights"  # the key of a config that names another file
# The same weights for other programs, which would load them in place of the new ones.
_OTHER_WEIGHTS = (
    *("model*.safetensors*", "consolidated*", "pytorch_model*", "tf_model*", "flax_model*"),
    *("rust_model.ot", "optimizer.pt", "*.gguf", "*.onnx*", "*.tflite"),
    *("original", "onnx", "openvino", "coreml", "metal", "checkpoint-*"),
)


class Source(NamedTuple):
    folder: Path
    config: dict[str, Any]
    catalog: Catalog
    types: dict[str, Type]

    @classmethod
    def of(cls, folder: Path, catalog: Catalog | None = None) -> "Source":
        if not (folder / CONFIG).exists():
            raise FileNotFoundError(
                f"source must be a Hugging Face model folder, but there is no {folder / CONFIG}"
            )
        config, catalog = _files.read_json(folder / CONFIG), catalog or catalog_of(folder)
        types = {name: tensor.type for name, tensor in catalog.tensors.items()}
        parts = [config, *(each for each in config.values() if isinstance(each, dict))]
        declared = any(
            each.get("quantization_config") or each.get("quantization") for each in parts
        )
        if declared or any(catalog.entries.values()) or any(t.bits < 8 for t in types.values()):
            raise ValueError(f"{folder} is already quantized; convert the original model")
        if any(
            tensor.file.path.suffix.lower() == _gguf.SUFFIX for tensor in catalog.tensors.values()
        ):
            raise ValueError(f"source must hold safetensors files; {folder} has only GGUF")
        return cls(folder, config, catalog, types)

    def choose(
        self, format: Format, select: Select | None = None, skip: Select | None = None
    ) -> Choice:
        kind = self.config.get("model_type")
        if refusal := _layers.why_refused(self.config, format):
            raise ValueError(f"{self.folder}, of type {kind!r}, cannot be converted: {refusal}")
        if select is None and not _layers.is_known(self.config):
            names = [name for name, type in self.types.items() if len(type.shape) == 2]
            raise ValueError(
                f"{self.folder}: cannot tell which matrices are linear layers in a model of type "
                f"{kind!r}. Choose the weights of its torch.nn.Linear modules with `select`, or "
                f"with --select PATTERN. It has {', '.join(_terminal.summarized(names)[:12])}"
            )
        choice = _layers.choose(self.types, format, self.config, select, skip)
        if not choice.chosen:
            reasons = "; ".join(dict.fromkeys(choice.left.values())) or "no matrices"
            raise ValueError(f"{self.folder} has no linear layer to convert. It has: {reasons}")
        return choice

    def other_files(self) -> tuple[list[Path], list[Path]]:
        """Those to copy, and those that are other copies of the weights, all relative."""
        read = {tensor.file.path for tensor in self.catalog.tensors.values()}
        read |= {self.folder / CONFIG, self.folder / INDEX}
        copied, omitted = [], []
        for path in sorted(set(self.folder.iterdir()) - read):
            if path.name.startswith(".") and (path.is_dir() or path.name.startswith("._")):
                continue
            if any(fnmatch(path.name.lower(), pattern) for pattern in _OTHER_WEIGHTS):
                omitted.append(path)
            elif path.is_dir():
                inside = os.walk(path, onerror=_reraise, followlinks=True)
                copied += [Path(root, name) for root, _, names in inside for name in names]
            else:
                copied.append(path)
        if broken := [path for path in copied if not path.exists()]:
            raise FileNotFoundError(f"source has a link to nothing, {broken[0]}; mend or remove it")
        relative = [[path.relative_to(self.folder) for path in each] for each in (copied, omitted)]
        return relative[0], relative[1]


def _reraise(error: OSError) -> None:
    raise error


def catalog_of(path: Path) -> Catalog:
    """Of the files that transformers would load, if it has those."""
    if (path / CONFIG).is_file() and (named := _files.read_json(path / CONFIG).get(NAMED_WEIGHTS)):
        return Catalog.of(path / str(named))
    is_single = (path / WEIGHTS).exists() and not (path / INDEX).exists()
    return Catalog.of(path / WEIGHTS if is_single else path)
