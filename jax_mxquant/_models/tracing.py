"""Traces `fun(params, *args, **kwargs)` as a function of its weights alone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.quantization import dequantize
from jax_mxquant._models import trees
from jax_mxquant._models.trees import Assignment, Copy

Select: TypeAlias = Callable[[str], bool] | None

_LISTED = 8
_HOLE = object()


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A leaf of the arguments that the jaxpr takes: a weight, or only the type of an array."""

    keys: KeyPath
    value: Any
    is_weight: bool

    @property
    def path(self) -> str:
        return trees.name_of(self.keys) or "params"

    @property
    def is_stored(self) -> bool:
        return isinstance(self.value, MXArray)


@dataclasses.dataclass(frozen=True)
class Traced:
    jaxpr: Any
    leaves: list[Leaf]
    unselected: list[str]
    # What `fun` returns, and what it assigns, with a hole for each result of the jaxpr.
    tree: Any
    results: list[Any]
    assignments: list[Assignment]

    def finish(self, computed: Sequence[Any], origins: Sequence[int | None]) -> Any:
        """Given the jaxpr's results, and for each the number of the leaf that it merely is."""
        rest = zip(computed, origins, strict=True)
        result = self.tree.unflatten(next(rest)[0] if e is _HOLE else e for e in self.results)
        stored: dict[Any, Leaf] = {
            number: leaf for number, leaf in enumerate(self.leaves) if leaf.is_stored
        }
        for assignment in self.assignments:
            filled = [next(rest) if each is _HOLE else (each, None) for each in assignment.leaves]
            for number, leaf in stored.items():
                is_within = leaf.keys[: len(assignment.path)] == assignment.path
                if is_within and number not in [origin for _, origin in filled]:
                    raise TypeError(
                        f"fun assigns floats to the MXArray {leaf.path!r}. Return them, and store "
                        "them outside autocast with .at[...].set"
                    )
            assignment.make([stored[i].value if i in stored else each for each, i in filled])
        return result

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
    given, leaves, unselected = (params, args, kwargs), [], []

    def note(keys: KeyPath, value: Any) -> Any:
        is_weight = is_stored(value)
        if keys[0].idx == 0 and _is_matrix(value):
            is_weight = select is None or bool(select(trees.name_of(keys)))
            unselected.extend([trees.name_of(keys)] * (not is_weight))
        if is_weight or isinstance(value, jax.ShapeDtypeStruct):
            leaves.append(Leaf(keys, value, is_weight))
        return value

    Copy(given, note)
    outline: list[Any] = []

    def flat(*inputs: Any) -> list[Any]:
        own = {leaf.keys: value for leaf, value in zip(leaves, inputs, strict=True)}
        copy = Copy(given, own.get)
        traced: list[Any] = []

        def with_holes(values: list[Any]) -> list[Any]:
            traced.extend(each for each in values if isinstance(each, jax.core.Tracer))
            return [_HOLE if isinstance(each, jax.core.Tracer) else each for each in values]

        params, args, kwargs = copy.tree
        results, tree = jax.tree.flatten(fun(params, *args, **kwargs))
        outline.extend([tree, with_holes(results)])
        outline.append([a._replace(leaves=with_holes(a.leaves)) for a in copy.assignments()])
        return traced

    types = [jax.eval_shape(dequantize, e.value) if e.is_stored else e.value for e in leaves]
    return Traced(jax.make_jaxpr(flat)(*types), leaves, unselected, *outline)


def _is_matrix(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return is_array and value.ndim >= 2 and jnp.issubdtype(value.dtype, jnp.floating)
