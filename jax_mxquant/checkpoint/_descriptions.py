"""What a folder's configs, and the marks that some writers leave in a file, say of a weight."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from jax_mxquant._spec.formats import FLOAT_DTYPES
from jax_mxquant.checkpoint import _files
from jax_mxquant.checkpoint._conventions import Convention, Evidence

_OTHER = "another scheme"
_FORMATS = {
    **dict.fromkeys(("mxfp4", "fp4", "float4_e2m1fn_x2"), "e2m1"),
    **dict.fromkeys(("mxfp8", "fp8_e4m3", "float8_e4m3fn"), "e4m3fn"),
    **dict.fromkeys(("fp8_e5m2", "float8_e5m2"), "e5m2"),
    "fp6_e2m3": "e2m3",
    "fp6_e3m2": "e3m2",
    "nvfp4": "nvfp4",
}
# Methods and schemes whose tensors tell the format by themselves.
_PLAIN_METHODS = ("modelopt", "fp8", "mxfp4", "mxfp8", "nvfp4", "ascend", "modelslim")
_PLAIN_SCHEMES = re.compile("MXFP|NVFP4|MIXED")
# Any other entry might change what the bytes mean.
_TORCHAO_KEYS = {
    *("elem_dtype", "block_size", "orig_dtype", "is_swizzled_scales"),
    *("kernel_preference", "use_triton_kernel", "act_quant_kwargs"),
}
_COMFYUI_KEYS = {"format", "group_size", "orig_dtype", "orig_shape", "full_precision_matrix_mult"}
_COMFYUI_METADATA = "_quantization_metadata"
_MALFORMED = ValueError, LookupError, TypeError, AttributeError


class Description(NamedTuple):
    """None is no statement."""

    format: str | None = None
    block_size: int | None = None
    writer: str | None = None  # of a mark
    swizzled: bool = False
    dtype: str = "bfloat16"
    source: str | None = None  # the tensor or the metadata key that holds a mark
    parts: tuple[str, ...] = ()  # tensors that must be among the array's parts

    def applied_to(self, row: Convention) -> Convention | None:
        """The row with the block size that is stated, or None if the weight cannot follow it."""
        is_marked = row.evidence is Evidence.MARK
        if is_marked and (self.writer, self.swizzled) != (row.writer, bool(row.swizzle)):
            return None
        if self.format != row.format.name and (self.format or row.evidence is Evidence.CONFIG):
            return None
        has_any_size = is_marked or row.tiles
        return row._replace(block_size=self.block_size) if has_any_size and self.block_size else row


class Configs:
    """Those of a folder. They are read only if some tensors are ambiguous."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    @cached_property
    def _all(self) -> list[dict[str, Any]]:
        names = "config.json", "hf_quant_config.json", "quant_model_description.json"
        paths = [self._folder and self._folder / name for name in names]
        return [_files.read_json(path) if path and path.exists() else {} for path in paths]

    def describe(self, name: str) -> Description:
        model, modelopt, msmodelslim = self._all
        try:
            scheme = msmodelslim.get(name) or modelopt.get("quantization", {}).get("quant_algo")
            if scheme:
                return Description(None if _PLAIN_SCHEMES.search(scheme) else _OTHER)
            return _configured(model, name.rpartition(".")[0])
        except _MALFORMED:
            return Description(_OTHER)


def _configured(model: Mapping[str, Any], layer: str) -> Description:
    if mlx := model.get("quantization"):
        own = mlx.get(layer)
        if mode := (own if isinstance(own, dict) else mlx).get("mode"):
            return Description(_FORMATS[mode])
    holder = model if "quantization_config" in model else model.get("text_config") or {}
    config = holder.get("quantization_config") or {}
    method = config.get("quant_method")
    if method == "quark":
        by_name = (config.get("layer_quant_config") or {}).items()
        schemes = [scheme for pattern, scheme in by_name if fnmatchcase(layer, pattern)]
        schemes.append((config.get("layer_type_quant_config") or {}).get("Linear"))
        scheme = next(filter(None, schemes), None) or config["global_quant_config"]
        return Description(_FORMATS[scheme["weight"]["dtype"]])
    if method is not None and not method.startswith(_PLAIN_METHODS):
        return Description(_OTHER)
    rows, columns = config.get("weight_block_size") or (None, None)
    return Description(block_size=_as_size(rows) if rows and rows == columns else None)


def _as_size(value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"not a block size: {value!r}")
    return value


class Marks:
    """Those of torchao and ComfyUI, and any that are `known` already.

    `marker` gives the bytes of a uint8 tensor, if there is one of that name.
    """

    def __init__(
        self,
        metadata: Sequence[Mapping[str, str]],
        marker: Callable[[str], bytes | None],
        known: Mapping[str, Description],
    ) -> None:
        self._metadata = {key: value for each in metadata[::-1] for key, value in each.items()}
        self._marker, self._known = marker, known

    def describe(self, name: str) -> Description:
        try:
            return self._known.get(name) or self._torchao(name) or self._comfyui(name)
        except _MALFORMED:
            return Description()

    def _torchao(self, name: str) -> Description | None:
        if name not in self._metadata:
            return None
        entry = json.loads(self._metadata[name])
        fields = {
            key: value["_data"] if isinstance(value, dict) else value
            for key, value in entry["_data"].items()
        }
        if not fields.keys() <= _TORCHAO_KEYS:
            return None
        spelled = {"MXTensor": fields.get("elem_dtype", ""), "NVFP4Tensor": "nvfp4"}[entry["_type"]]
        dtypes = [dtype.name for dtype in FLOAT_DTYPES if dtype.name == fields.get("orig_dtype")]
        layer, dot, leaf = name.rpartition(".")
        parts = (
            part for part in entry.get("_tensor_data_names", ()) if not part.startswith("act_")
        )
        return Description(
            _FORMATS[spelled],
            _as_size(fields["block_size"]),
            "torchao",
            bool(fields.get("is_swizzled_scales")),
            dtypes[0] if dtypes else "bfloat16",
            source=name,
            parts=tuple(f"{layer}{dot}_{leaf}_{part}" for part in parts),
        )

    @cached_property
    def _comfyui_layers(self) -> dict[str, Any]:
        return json.loads(self._metadata.get(_COMFYUI_METADATA, '{"layers": {}}'))["layers"]

    def _comfyui(self, name: str) -> Description:
        layer, dot, _ = name.rpartition(".")
        source = f"{layer}{dot}comfy_quant"
        if marker := self._marker(source):
            entry = json.loads(marker)
        else:  # Here the names lack the prefix of a file that holds several models.
            source, layers = _COMFYUI_METADATA, self._comfyui_layers
            entry = layers.get(layer) or layers[layer.removeprefix("model.diffusion_model.")]
        if not entry.keys() <= _COMFYUI_KEYS:
            return Description()
        return Description(_FORMATS[entry["format"]], None, "ComfyUI", True, source=source)
