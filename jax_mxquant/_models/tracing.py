"""Traces `fun(params, *args, **kwargs)` as a function of its weights alone."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.quantization import dequantize

Select: TypeAlias = Callable[[str], bool] | None

_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A leaf of the arguments that the jaxpr takes: a weight, or only the type of an array."""

    position: int
    path: str
    value: Any
    is_weight: bool

    @property
    def is_stored(self) -> bool:
        return isinstance(self.value, MXArray)


@dataclasses.dataclass(frozen=True)
class Traced:
    jaxpr: Any
    leaves: list[Leaf]
    finish: Callable[[Sequence[Any]], Any]  # from the jaxpr's results to what `fun` returns
    unselected: list[str]

    def describe_weights(self) -> str:
        """For an error that says that none of them was of use."""
        if weights := [leaf.path for leaf in self.leaves if leaf.is_weight]:
            return f"No product has exactly one of the weights {listed(weights)} as an operand."
        if self.unselected:
            return f"select holds for none of the paths {listed(self.unselected)}."
        return "params, the first argument, holds no float array of rank 2 or more."


def listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _LISTED} more" * (len(paths) > _LISTED)
    return ", ".join(map(repr, paths[:_LISTED])) + more


def is_stored(value: Any) -> bool:
    return isinstance(value, MXArray)


def check(fun: Any, select: Any) -> None:
    if not callable(fun):
        raise TypeError(f"fun must be a function of params and other arguments; got {fun!r}")
    if select is not None and not callable(select):
        raise TypeError(f"select must be None, or a function from a path to a bool; got {select!r}")


def trace(fun: Callable[..., Any], select: Select, params: Any, args: Any, kwargs: Any) -> Traced:
    given = params, args, kwargs
    keyed, tree = jax.tree.flatten_with_path(given, is_stored)
    values, leaves, unselected = [value for _, value in keyed], [], []
    for position, (keys, value) in enumerate(keyed):
        is_weight = is_stored(value)
        if keys[0].idx == 0 and _is_matrix(value):
            is_weight = select is None or bool(select(_path(keys)))
            unselected += [_path(keys)] * (not is_weight)
        if is_weight or isinstance(value, jax.ShapeDtypeStruct):
            leaves.append(Leaf(position, _path(keys), value, is_weight))
    outcome: dict[str, Any] = {}

    def flat(*inputs: Any) -> list[Any]:
        own = list(values)
        for leaf, value in zip(leaves, inputs, strict=True):
            own[leaf.position] = value
        params, args, kwargs = arguments = jax.tree.unflatten(tree, own)
        before = dict(jax.tree.leaves_with_path(arguments))
        result = fun(params, *args, **kwargs)
        after = jax.tree.leaves_with_path(arguments)
        changed = {
            keys: new
            for keys, new in after
            if isinstance(keys[-1], GetAttrKey) and before.get(keys, new) is not new
        }
        results, outcome["tree"] = jax.tree.flatten((result, list(changed.values())))
        outcome["changed"] = list(changed)
        outcome["static"] = [None if _is_traced(each) else each for each in results]
        return list(filter(_is_traced, results))

    def finish(computed: Sequence[Any]) -> Any:
        rest = iter(computed)
        results = [next(rest) if each is None else each for each in outcome["static"]]
        result, changed = outcome["tree"].unflatten(results)
        _assign(given, dict(zip(outcome["changed"], changed, strict=True)))
        return result

    types = [jax.eval_shape(dequantize, e.value) if e.is_stored else e.value for e in leaves]
    return Traced(jax.make_jaxpr(flat)(*types), leaves, finish, unselected)


def _is_matrix(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return is_array and value.ndim >= 2 and jnp.issubdtype(value.dtype, jnp.floating)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _path(keys: KeyPath) -> str:
    argument = ("", "args/", "kwargs/")[keys[0].idx]
    return argument + keystr(keys[1:], simple=True, separator="/")


def _assign(arguments: Any, changed: dict[KeyPath, Any]) -> None:
    """`fun` ran on copies. What it assigned to them, as NNX's layers do, goes to the originals."""
    for keys, value in changed.items():
        node = arguments
        for key in keys[:-1]:
            children = jax.tree.leaves_with_path(node, lambda each, node=node: each is not node)
            node = dict(children)[key,]
        name = keys[-1].name
        getattr(node, f"set_{name}", partial(setattr, node, name))(value)
