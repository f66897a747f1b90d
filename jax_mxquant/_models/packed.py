"""A stored weight on its way through a jaxpr that was traced for its values."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jax_mxquant import _compat
from jax_mxquant._arrays import array, indexing, shaping
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.mapping import Grain, Parts, ShapingError, coarse, remap
from jax_mxquant._arrays.quantization import dequantize
from jax_mxquant._backends import sharding
from jax_mxquant._models import equations
from jax_mxquant._models.equations import shape_of
from jax_mxquant._models.standins import StandIn, scanned
from jax_mxquant._spec.formats import FLOAT_DTYPES


@partial(jax.tree_util.register_dataclass, data_fields=["parts"], meta_fields=["dtype", "order"])
@dataclasses.dataclass(frozen=True)
class Packed(StandIn):
    parts: Parts
    dtype: np.dtype  # It may be wider than that of `parts`.
    order: tuple[int, ...] = ()  # a transposition of the last axes, which a product gets for free

    @classmethod
    def of(cls, q: MXArray) -> "Packed":
        return cls(lax.stop_gradient(array.parts(q)), q.dtype)

    def array(self) -> MXArray:
        q = array.of(self.parts)
        return q.transpose(self._whole_order) if self.order else q

    def values(self) -> Array:
        values = dequantize(array.of(self.parts))
        return values.transpose(self._whole_order).astype(self.dtype)

    @property
    def _whole_order(self) -> list[int]:
        ndim = len(self.parts.shape)
        return [*range(ndim - len(self.order)), *(axis + ndim for axis in self.order)]

    def _settled(self) -> "Packed":
        return Packed(array.parts(self.array()), self.dtype)

    def moved(self, eqn: JaxprEqn, indices: list[Array]) -> list[Any] | None:
        name = eqn.primitive.name
        if name == "transpose":
            order = [self._whole_order[axis] for axis in eqn.params["permutation"]]
            moved = itertools.dropwhile(lambda pair: pair[0] == pair[1], enumerate(order))
            return [dataclasses.replace(self, order=tuple(axis - len(order) for _, axis in moved))]
        if name == "convert_element_type":
            return self._cast(eqn.params["new_dtype"])
        if name in ("copy", "name", "pvary", "stop_gradient"):
            return [jax.tree.map(lambda leaf: _compat.bind(eqn, [leaf])[0], self)]
        if (moves := _moves(eqn)) is None:
            return None
        own = self._settled()
        try:
            return [
                own._holding(
                    sharding.typed_like(move, var.aval, own.parts, *indices), bool(indices)
                )
                for move, var in zip(moves, eqn.outvars, strict=True)
            ]
        except ShapingError:
            return None

    def _cast(self, dtype: np.dtype) -> list[Any] | None:
        encoding = self.parts.encoding
        if dtype in FLOAT_DTYPES and encoding.dtype == np.float32:
            encoding = encoding._replace(dtype=dtype)  # Values are rounded as they are read.
        elif dtype not in (encoding.dtype, np.float32):
            return None
        return [Packed(Parts(self.parts.stored, encoding), dtype, self.order)]

    def scanned(self) -> tuple[Any, Callable[[Any, Array], Any]]:
        own = self._settled() if len(self.order) == len(self.parts.shape) else self
        if 0 in own.parts.blocked:
            return scanned(self.values())
        if not jnp.issubdtype(own.parts.stored.data.dtype, jnp.floating) or not own.parts.shape[0]:
            return scanned(own)
        return None, lambda _, number: own._holding(indexing.get(own.parts, number))

    def _holding(self, q: Parts, was_looked_up: bool = True) -> "Packed":
        """What a loop looks up, it also stacks for the backward pass."""
        parts = Parts(*q.encoding.in_bytes(q.stored)) if was_looked_up else q
        return dataclasses.replace(self, parts=parts)

    def cut(self, placed: NamedSharding) -> tuple[Any, Any]:
        own = self._settled()
        q, shards = own.parts, sharding.shard_counts(placed, len(self.parts.shape))
        for axis in range(-len(q.shape), 0):
            if shards[axis] > 1 and q.shape[axis] % (shards[axis] * q.encoding.granule(axis)) != 0:
                return self.values(), placed.spec
        return own, jax.tree.map(lambda leaf: sharding.dividing(placed, leaf.shape).spec, own)


def _moves(eqn: JaxprEqn) -> list[Callable[..., Parts]] | None:
    """For each result of the equation, how it comes from the operand and any indices."""
    name, params, shape = eqn.primitive.name, eqn.params, shape_of(eqn.outvars[0])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [lambda q: shaping.reshape(q, shape)]
    if name == "broadcast_in_dim":
        lengths = dict(zip(params["broadcast_dimensions"], shape_of(eqn.invars[0]), strict=True))
        expanded = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
        return [lambda q: shaping.broadcast_to(shaping.reshape(q, expanded), shape)]
    if name in ("slice", "split", "unstack"):
        return [partial(indexing.get, index=index) for index in _static_indexes(eqn)]
    if name in ("dynamic_slice", "gather"):
        return [partial(_look_up, eqn)]
    if name in equations.GATHERS and params["tiled"]:
        axis = params["all_gather_dimension"] - len(shape)
        return [
            lambda q: shaping.gathered(
                _varying_alike(q), axis, lambda leaf: _compat.bind(eqn, [leaf])[0]
            )
        ]
    if name == "sharding_constraint" and isinstance(placed := params["sharding"], NamedSharding):

        def constrain(leaf: Array) -> Array:
            return lax.with_sharding_constraint(leaf, sharding.dividing(placed, leaf.shape))

        return [partial(jax.tree.map, constrain)]
    # What is left of the copies only places values, and the result's type says where.
    return [lambda q: q] if name in equations.COPIES else None


def _varying_alike(q: Parts) -> Parts:
    """A tensor scale is the same on all devices that share a line, but is gathered all the same."""
    leaves, tree = jax.tree.flatten(q)
    return jax.tree.unflatten(tree, sharding.vary_alike(*leaves))


def _static_indexes(eqn: JaxprEqn) -> list[tuple[Any, ...]]:
    params = eqn.params
    if eqn.primitive.name == "slice":
        starts = params["start_indices"]
        return [
            tuple(
                map(slice, starts, params["limit_indices"], params["strides"] or [1] * len(starts))
            )
        ]
    entries: Sequence[Any] = range(len(eqn.outvars))
    if eqn.primitive.name == "split":
        entries = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *params["sizes"]]))]
    return [(*[slice(None)] * params["axis"], entry) for entry in entries]


def _look_up(eqn: JaxprEqn, q: Parts, *indices: Array) -> Parts:
    """A `gather` or a `dynamic_slice`, which must take all of each blocked axis."""
    params, shape, places = eqn.params, q.shape, equations.axis_map(eqn)
    assert places is not None
    sizes, numbers = params["slice_sizes"], params.get("dimension_numbers")
    is_filled = params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    indexed = numbers.start_index_map if numbers else ()
    whole = {
        axis: place
        for place, axes in enumerate(places)
        for axis in axes
        if sizes[axis] == shape[axis] and axis not in indexed
    }
    fill = float(params["fill_value"]) if is_filled else 0.0
    if not set(q.blocked) <= set(whole) or not (fill == 0 or math.isnan(fill)):
        raise ShapingError

    def move(grain: Grain, leaves: list[Array], *indices: Array) -> Array:
        own = tuple(map(coarse, sizes, grain))
        if numbers is None:
            return lax.dynamic_slice(leaves[0], indices, own, allow_negative_indices=False)
        # A scale byte of 255 is NaN in every format.
        filler = 255 * (fill != 0) if jnp.issubdtype(leaves[0].dtype, jnp.integer) else fill
        filler = np.array(filler).astype(leaves[0].dtype).item()
        return lax.gather(
            leaves[0], indices[0], numbers, own, mode=params["mode"], fill_value=filler
        )

    keeps_pairs = whole.get(len(shape) - 1) == len(places) - 1
    return remap(move, [q], [whole[axis] for axis in q.blocked], *indices, keeps_pairs=keeps_pairs)
