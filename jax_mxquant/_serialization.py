"""How pickles and exported programs hold our objects. Pickles name this module, so it never moves.

An object is a record: a dict with its type, the version of the format, and its fields by name.
"""

import copyreg
import dataclasses
import json
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_mxquant._arrays import array, operators, quantization, report
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.report import ErrorReport
from jax_mxquant._products import fronts
from jax_mxquant._products.recipes import Product, Quantizer, Recipe
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.formats import as_format
from jax_mxquant._spec.schemes import Blocks

_VERSION = 2


def _encoding_fields(encoding: Encoding) -> dict[str, Any]:
    format, (axes, size), dtype, spare_nibble, remainders = encoding
    return {
        "format": format.name,
        "axes": axes,
        "block_size": size,
        "dtype": dtype.name,
        "spare_nibble": spare_nibble,
        "remainders": remainders,
    }


def _encoding(
    format: str, axes: Any, block_size: int, dtype: str, spare_nibble: bool, remainders: Any = None
) -> Encoding:
    blocks, remainders = Blocks(tuple(axes), block_size), remainders and tuple(remainders)
    return Encoding(as_format(format), blocks, jnp.dtype(dtype), spare_nibble, remainders)


def _array_fields(q: MXArray) -> dict[str, Any]:
    leaves, encoding = q.tree_flatten()
    return {"encoding": encoding, **Stored(*leaves)._asdict()}


def _array(encoding: Encoding, **leaves: Any) -> MXArray:
    return array.assemble(Stored(**leaves), encoding)


def _dataclass_fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


# For each type: how to get its fields, and how to make one from them.
_RECORDS: dict[type, tuple[Callable[[Any], dict[str, Any]], Callable[..., Any]]] = {
    Encoding: (_encoding_fields, _encoding),
    MXArray: (_array_fields, _array),
    ErrorReport: (ErrorReport._asdict, ErrorReport),
    **{each: (_dataclass_fields, each) for each in (Quantizer, Product, Recipe)},
}
_MAKERS = {each.__name__: make for each, (_, make) in _RECORDS.items()}


def _record(value: Any) -> dict[str, Any]:
    fields = _RECORDS[type(value)][0](value)
    return {"type": type(value).__name__, "version": _VERSION, "fields": fields}


def require_known_version(kind: str, version: int) -> None:
    if version > _VERSION:
        raise ValueError(
            f"this {kind} has format version {version}; upgrade jax_mxquant to read it"
        )


def restore(record: dict[str, Any]) -> Any:
    require_known_version(record["type"], record["version"])
    return _MAKERS[record["type"]](**record["fields"])


def publish(module: str) -> None:
    """Has pickles name a module's classes and functions by it, and not by a private one."""
    for name in sys.modules[module].__all__:
        if callable(value := getattr(sys.modules[module], name)):
            value.__module__ = module


def _encoding_from_json(serialized: bytes) -> Encoding:
    record = json.loads(serialized)
    return _encoding(*record) if isinstance(record, list) else restore(record)  # version 1 or later


for _type in _RECORDS:
    copyreg.pickle(_type, lambda value: (restore, (_record(value),)))
jax.export.register_pytree_node_serialization(
    MXArray,
    serialized_name="jax_mxquant.MXArray",
    serialize_auxdata=lambda encoding: json.dumps(_record(encoding)).encode(),
    deserialize_auxdata=_encoding_from_json,
)
jax.export.register_namedtuple_serialization(ErrorReport, serialized_name="jax_mxquant.ErrorReport")


def _set_version_1_state(q: MXArray, state: tuple[Any, Any, bytes]) -> None:
    data, scale, encoding = state
    q._adopt(Stored(data, scale), _encoding_from_json(encoding))


MXArray.__setstate__ = _set_version_1_state  # type: ignore[attr-defined]


class _Version1Format:
    def __new__(cls, name: str, *_: Any) -> Any:
        return as_format(name)


# Pickles of version 1 look for these names, in modules that are gone.
_VERSION_1_NAMES: dict[str, dict[str, Any]] = {
    "array": {"MXArray": MXArray, "Encoding": Encoding},
    "formats": {"Format": _Version1Format},
    "scheme": {"Blocks": Blocks},
    "recipes": {"Quantizer": Quantizer, "Product": Product, "Recipe": Recipe},
    "report": vars(report),
    "operators": vars(operators),
    "quantization": vars(quantization),
    "products": vars(fronts),
}
for _name, _contents in _VERSION_1_NAMES.items():
    sys.modules[f"jax_mxquant.{_name}"] = _module = types.ModuleType(f"jax_mxquant.{_name}")
    vars(_module).update((name, each) for name, each in _contents.items() if name[0] != "_")
