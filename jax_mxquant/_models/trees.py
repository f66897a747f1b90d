"""Copies of pytrees that hold mutable objects, as NNX's modules are."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jax_mxquant._arrays.array import MXArray


class Assignment(NamedTuple):
    """A new value for an attribute. The objects in it are leaves."""

    target: Any
    name: str
    path: KeyPath
    tree: Any
    leaves: list[Any]

    def make(self, leaves: list[Any]) -> None:
        assign = getattr(self.target, f"set_{self.name}", partial(setattr, self.target, self.name))
        assign(self.tree.unflatten(leaves))


@dataclasses.dataclass
class Copy:
    """A tree with other leaves. An object at several places stays one, under its first path."""

    original: dataclasses.InitVar[Any]
    replace: Callable[[KeyPath, Any], Any]

    def __post_init__(self, original: Any) -> None:
        self._objects: dict[int, tuple[KeyPath, Any, Any]] = {}
        self.tree = self._copied((), original)
        self._originals = {id(copy): original for _, original, copy in self._objects.values()}
        self._before = {id(copy): self._contents(copy) for *_, copy in self._objects.values()}

    def _copied(self, path: KeyPath, node: Any) -> Any:
        if id(node) in self._objects:
            return self._objects[id(node)][2]
        children, tree = _children(node)
        if isinstance(node, MXArray) or () in children:
            return self.replace(path, node)
        copy = tree.unflatten([self._copied(path + key, each) for key, each in children.items()])
        if not isinstance(node, tuple | list | dict | None):
            self._objects[id(node)] = path, node, copy
        return copy

    def _contents(self, node: Any) -> dict[KeyPath, tuple[list[Any], Any]]:
        flatten = partial(jax.tree.flatten, is_leaf=lambda each: id(each) in self._originals)
        return {key: flatten(child) for key, child in _children(node)[0].items()}

    def assignments(self) -> list[Assignment]:
        """What has been assigned to the objects of the copy, for those of the original."""
        found = []
        for path, original, copy in self._objects.values():
            for key, (leaves, tree) in self._contents(copy).items():
                old, old_tree = self._before[id(copy)].get(key, ([], None))
                if (
                    old_tree
                    and tree == old_tree
                    and all(a is b for a, b in zip(leaves, old, strict=True))
                ):
                    continue
                if isinstance(key[0], GetAttrKey):
                    own = [self._originals.get(id(leaf), leaf) for leaf in leaves]
                    found.append(Assignment(original, key[0].name, path + key, tree, own))
                else:
                    warnings.warn(
                        f"what fun assigns to {name_of(path + key)!r} is lost", stacklevel=1
                    )
        return found


def name_of(path: KeyPath) -> str:
    """For a path into `(params, args, kwargs)`."""
    return ("", "args/", "kwargs/")[path[0].idx] + keystr(path[1:], simple=True, separator="/")


def _children(node: Any) -> tuple[dict[KeyPath, Any], Any]:
    """A leaf is its own child, at the empty path."""
    children, tree = jax.tree.flatten_with_path(node, lambda each: each is not node)
    return dict(children), tree
