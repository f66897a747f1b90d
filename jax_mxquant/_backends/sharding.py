"""Keeps results sharded as their inputs are.

On automatic mesh axes XLA does that by itself. On explicit axes, shardings are part of the
types, so they are worked out here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jax_mxquant import _compat
from jax_mxquant._spec.encodings import Encoding
from jax_mxquant._spec.schemes import Shape


def names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a PartitionSpec."""
    return (entry,) if isinstance(entry, str) else entry or ()


def with_partitions(placed: NamedSharding, entries: Sequence[Any]) -> NamedSharding:
    return NamedSharding(placed.mesh, placed.spec.update(partitions=entries))


def shard_counts(placed: NamedSharding, ndim: int) -> list[int]:
    entries = (_compat.spec_partitions(placed.spec) + [None] * ndim)[:ndim]
    cuts = [() if entry is jax.P.UNCONSTRAINED else names(entry) for entry in entries]
    return [math.prod(placed.mesh.shape[name] for name in cut) for cut in cuts]


def dividing(placed: NamedSharding, shape: Shape, granules: Sequence[int] = ()) -> NamedSharding:
    """The sharding, less the axes on which `shape` would not be cut evenly, or not at granules."""
    entries, counts = _compat.spec_partitions(placed.spec), shard_counts(placed, len(shape))
    axes = zip(entries, counts, shape, granules or [1] * len(shape), strict=False)
    spec = [e if n == 1 or length % (n * granule) == 0 else None for e, n, length, granule in axes]
    return with_partitions(placed, spec + [None] * (len(shape) - len(spec)))


def result_type(like: ShapedArray, shape: Shape, dtype: DTypeLike) -> ShapedArray:
    """A type whose leading axes are sharded as those of `like`, where they divide evenly."""
    sharding = dividing(like.sharding, shape)
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def values_type(operand: Any, encoding: Encoding | None) -> ShapedArray:
    """That of an operand's values, given the type of the array or of its stored leaves."""
    if encoding is None:
        return operand
    return result_type(operand.data, encoding.shape(operand.data), encoding.dtype)


def merged(like: ShapedArray, start: int, count: int) -> ShapedArray:
    """The type with `count` axes from `start` on as one, which is cut over all their mesh axes."""
    shape, entries, run = list(like.shape), _compat.partitions(like), slice(start, start + count)
    shape[run], entries[run] = [math.prod(shape[run])], [sum(map(names, entries[run]), ()) or None]
    return like.update(shape=tuple(shape), sharding=with_partitions(like.sharding, entries))


def reshaped(x: Array, type: ShapedArray) -> Array:
    is_explicit = type.sharding.mesh.explicit_axes
    return lax.reshape(x, type.shape, out_sharding=type.sharding if is_explicit else None)


def placed_as(x: Array, type: ShapedArray) -> Array:
    differs = type.sharding.mesh.explicit_axes and jax.typeof(x).sharding != type.sharding
    return jax.sharding.reshard(x, type.sharding) if differs else x


def with_first_axis(x: Array, entry: Any) -> Array:
    """x with its first axis cut over these explicit mesh axes, and no other axis cut over them."""
    like = jax.typeof(x)
    others = [
        None if set(names(e)) & set(names(entry)) else e for e in _compat.partitions(like)[1:]
    ]
    return placed_as(x, like.update(sharding=with_partitions(like.sharding, [entry, *others])))


def replicated(x: Array) -> Array:
    """x, whole on each device along the explicit axes."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.reshard(x, NamedSharding(mesh, jax.P())) if mesh.explicit_axes else x


def gathered(tree: Any, target: _compat.Target) -> Any:
    """The same along the automatic axes, also of a mesh that the types do not show."""
    mesh = _compat.mesh_of(jax.tree.map(jax.typeof, tree))
    if mesh.empty:
        mesh = jax.sharding.AbstractMesh((target.devices,), ("devices",))
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, jax.P()))


def of_gradient(primal: ShapedArray, order: Sequence[int], out: ShapedArray) -> Any:
    """The sharding of a gradient whose axes are `order` of the primal's, on an explicit mesh."""
    mesh, axes = out.sharding.mesh, _compat.partitions(primal)
    if not mesh.explicit_axes:
        return None
    # Newer jax hands over the gradient's type, and older jax the primal's.
    unreduced = primal.sharding.spec.reduced | primal.sharding.spec.unreduced
    spec = jax.P(*(axes[axis] for axis in order), unreduced=unreduced)
    return NamedSharding(mesh, spec)


def _without_reduced(x: Array) -> Array:
    """`P(reduced=...)` only says what the gradient will be, and few operations accept it."""
    like = jax.typeof(x)
    mesh = like.sharding.mesh
    if manual := _compat.reduced_manual_axes(like):
        x = lax.pcast(x, tuple(sorted(manual)), to="varying")
    if like.sharding.spec.reduced - manual:
        return jax.sharding.reshard(x, NamedSharding(mesh, jax.P(*_compat.partitions(like))))
    return x


def shard_shape(x: ShapedArray, granules: Sequence[int]) -> Shape:
    """The shape that `shard_by_shard` hands to its function."""
    if not x.sharding.mesh.explicit_axes:
        return x.shape
    return dividing(x.sharding, x.shape, granules).shard_shape(x.shape)


def automatically(function: Callable[..., Any], results: Any, *operands: Any) -> Any:
    """Calls `function`, and leaves it to XLA to arrive at the shardings of the types `results`."""
    mesh = _compat.mesh_of(jax.tree.map(jax.typeof, operands))
    if not mesh.explicit_axes:
        return function(*jax.tree.map(_without_reduced, operands))
    shardings = jax.tree.map(lambda result: result.sharding, results)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=shardings
        )
        return automatic(*jax.tree.map(_without_reduced, operands))


def typed_like(function: Callable[..., Any], like: Any, *operands: Any) -> Any:
    """Calls `function` automatically, for results that are sharded as the type `like` is."""
    if not like.sharding.mesh.explicit_axes:
        return automatically(function, None, *operands)
    unsharded = jax.tree.map(lambda a: jax.ShapeDtypeStruct(np.shape(a), a.dtype), operands)
    shapes = jax.eval_shape(function, *unsharded)
    results = jax.tree.map(lambda each: result_type(like, each.shape, each.dtype), shapes)
    return automatically(function, results, *operands)


def shard_by_shard(
    function: Callable[..., Any],
    results: Any,
    granules: Sequence[int],
    x: Array,
    *others: Any,
) -> Any:
    """Calls a kernel that XLA cannot partition on each shard of x.

    An axis whose shards do not hold whole granules is gathered first.
    """
    x = _without_reduced(x)
    like = jax.typeof(x)
    mesh = like.sharding.mesh
    if not mesh.explicit_axes:
        return function(x, *others)
    spec = dividing(like.sharding, x.shape, granules).spec
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(
            function, out_specs=spec, axis_names=set(mesh.explicit_axes), check_vma=False
        )
        outputs = mapped(jax.sharding.reshard(x, spec), *others)
        return jax.sharding.reshard(outputs, jax.tree.map(lambda result: result.sharding, results))


def vary_alike(*arrays: Array) -> list[Array]:
    """Inside `shard_map`, makes each array vary over every mesh axis that one of them does."""
    varying = [_compat.varying_axes(jax.typeof(array)) for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own)) for own in varying]
    return [
        lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]
