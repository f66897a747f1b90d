"""The dict that `load` returns, which remembers what `save` needs to write the same file."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jax_mxquant import _serialization
from jax_mxquant.checkpoint._conventions import CONVENTIONS, Convention
from jax_mxquant.checkpoint._files import Type

_ROWS = {row.key: row for row in CONVENTIONS}


class _Values(tuple[Any, ...]):
    """Static data that is no part of the structure: `inspect`, which reads none, gives the same."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple)

    def __hash__(self) -> int:
        return 0


@jax.tree_util.register_pytree_with_keys_class
class Checkpoint(dict[str, Any]):
    """Tensors by name, with their files' `metadata`, and a memory of how each was stored."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.metadata: dict[str, str] = {}
        # For each stored tensor that `save` would not write so by itself: its dtype and shape.
        self._types: dict[str, tuple[str, tuple[int, ...]]] = {}
        # For each MX array: the key of its convention.
        self._conventions: dict[str, str] = {}
        # The bits of tensor scales that were stored as divisors. Inverting twice would change them.
        self._divisors: dict[str, tuple[int, ...]] = {}

    def remember(self, name: str, stored: Type | Convention | np.ndarray) -> None:
        if isinstance(stored, Type):
            self._types[name] = stored.dtype.name, stored.shape
        elif isinstance(stored, Convention):
            self._conventions[name] = stored.key
        else:
            self._divisors[name] = tuple(stored.ravel().view(np.uint32).tolist())

    def stored_type(self, name: str) -> Type | None:
        dtype, shape = self._types.get(name, (None, ()))
        return Type(np.dtype(dtype), shape) if dtype else None

    def convention(self, name: str) -> Convention | None:
        """The one in which the MX array `name` was stored."""
        return _ROWS.get(self._conventions.get(name, ""))

    def divisors(self, name: str) -> np.ndarray:
        return np.array(self._divisors.get(name, ()), np.uint32).view(np.float32)

    def copy(self) -> "Checkpoint":
        return self | {}

    def __or__(self, other: Any) -> Any:
        return _joined(self, other) if isinstance(other, dict) else NotImplemented

    def __ror__(self, other: Any) -> Any:
        return _joined(other, self) if isinstance(other, dict) else NotImplemented

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        if isinstance(other, Checkpoint):
            for name, memory in vars(other).items():
                vars(self)[name].update(memory)
        return self

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        names = tuple(sorted(self))
        memory = tuple(
            (name, (_Values if name == "_divisors" else tuple)(sorted(each.items())))
            for name, each in vars(self).items()
        )
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], (names, memory)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Iterable[Any]) -> "Checkpoint":
        names, memory = static
        self = cls(zip(names, values, strict=True))
        vars(self).update((name, dict(items)) for name, items in memory)
        return self


def _joined(*parts: Mapping[str, Any]) -> Checkpoint:
    result = Checkpoint()
    for part in parts:
        result |= part
    return result


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _static_from_json(serialized: bytes) -> Any:
    record = json.loads(serialized)
    _serialization.require_known_version("Checkpoint", record["version"])
    return _as_tuples(record["static"])


jax.export.register_pytree_node_serialization(
    Checkpoint,
    serialized_name="jax_mxquant.Checkpoint",
    serialize_auxdata=lambda static: json.dumps({"version": 2, "static": static}).encode(),
    deserialize_auxdata=_static_from_json,
)
