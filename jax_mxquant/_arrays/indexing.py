"""Reads and writes stored values at an index, in whole blocks."""

import functools
import operator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._arrays import arguments, mapping, shaping
from jax_mxquant._arrays.mapping import Grain, Parts, ShapingError, coarse, remap, settled
from jax_mxquant._primitives.quantize import quantize
from jax_mxquant._spec.encodings import Encoding
from jax_mxquant._spec.requests import Quantize
from jax_mxquant._spec.schemes import Blocks, Scheme, Shape

_WHOLE = None, None, None
_DYNAMIC = "dynamic"


class _Item(NamedTuple):
    """One entry of an index. Integers and arrays travel apart, so that they compile once."""

    axis: int | None  # None for `None`, a bool and an `...` that stands for nothing
    static: Any  # one of those, a slice's three numbers, or `_DYNAMIC`

    @property
    def is_dynamic(self) -> bool:
        return self.static == _DYNAMIC


class _Index(NamedTuple):
    items: tuple[_Item, ...]  # with one for each axis
    shape: Shape

    def on(self, grain: Grain, dynamic: Any) -> tuple[Any, ...]:
        """The index for a leaf."""
        dynamic, index = iter(dynamic), []
        for item in self.items:
            if item.axis is None or item.is_dynamic:
                index.append(next(dynamic) if item.is_dynamic else item.static)
            elif (each := grain[item.axis]) == 1 or item.static == _WHOLE:
                index.append(slice(*item.static))
            else:
                run = self.run(item.axis)
                index.append(slice(run.start // each, coarse(run.stop, each)) if each else slice(1))
        return tuple(index)

    def along(self, axis: int) -> _Item:
        return next(item for item in self.items if item.axis == axis % len(self.shape))

    def run(self, axis: int) -> range:
        return range(self.shape[axis])[slice(*self.along(axis).static)]

    def takes_whole(self, axis: int, granule: int) -> bool:
        """Whether it takes a run of whole granules along the axis."""
        if (item := self.along(axis)).is_dynamic or item.static == _WHOLE:
            return not item.is_dynamic
        run = self.run(axis)
        ends_well = run.stop % granule == 0 or run.stop == self.shape[axis]
        return run.step == 1 and run.start % granule == 0 and ends_well

    def result(self, blocked: list[int], dynamic: Any) -> tuple[Shape, list[int]]:
        """Its shape, and where the blocked axes go: those whose length follows theirs."""

        def shape(extra: int) -> Shape:
            lengths = [n + extra * (axis in blocked) for axis, n in enumerate(self.shape)]
            whole = [i._replace(static=_WHOLE) if i.axis in blocked else i for i in self.items]
            index = self._replace(items=tuple(whole)) if extra else self
            values = jax.ShapeDtypeStruct(lengths, np.uint8)
            unplaced = jax.tree.map(lambda i: jax.ShapeDtypeStruct(i.shape, i.dtype), dynamic)
            ones = (1,) * len(lengths)
            return jax.eval_shape(lambda x, i: x[index.on(ones, i)], values, unplaced).shape

        own, longer = shape(0), shape(1)
        return own, [axis - len(own) for axis in range(len(own)) if own[axis] != longer[axis]]

    @property
    def is_whole_elsewhere(self) -> bool:
        return all(item.is_dynamic or item.static == _WHOLE for item in self.items)

    @property
    def keeps_pairs(self) -> bool:
        ends_with_it = self.items[-1].axis == len(self.shape) - 1
        return ends_with_it and self.takes_whole(-1, 2)


def get(q: Parts, index: Any) -> Parts:
    return _get(q, *_parse(q, index))


@partial(jax.jit, static_argnums=1, inline=True)
def _get(q: Parts, index: _Index, dynamic: list[Any]) -> Parts:
    return remap(
        lambda grain, leaves, *dynamic: leaves[0][index.on(grain, dynamic)],
        [q],
        index.result(q.blocked, dynamic)[1],
        *dynamic,
        keeps_pairs=index.keeps_pairs,
    )


def updated(q: Parts, index: Any, value: Parts | Array) -> Parts:
    return settled(_updated(q, *_parse(q, index), value))


@partial(jax.jit, static_argnums=1, inline=True)
def _updated(q: Parts, index: _Index, dynamic: list[Any], value: Parts | Array) -> Parts:
    shape, blocked = index.result(q.blocked, dynamic)
    value = _as_stored(value, q, shape, Blocks(tuple(blocked), q.encoding.blocks.size))

    is_float = jnp.issubdtype(q.stored.data.dtype, jnp.floating)
    are_scalars = [getattr(each, "shape", None) == () for each in dynamic]

    def move(grain: Grain, leaves: list[Array], *dynamic: Any) -> Array:
        def scatter(whole: Array, part: Array, *dynamic: Any) -> Array:
            return whole.at[index.on(grain, dynamic)].set(part)

        if is_float and dynamic and all(are_scalars) and index.is_whole_elsewhere:
            select = partial(_select, [item.axis for item in index.items if item.is_dynamic])
            return lax.platform_dependent(*leaves, *dynamic, cpu=select, default=scatter)
        return scatter(*leaves, *dynamic)

    def set_nibbles(data: list[Array], *dynamic: Any) -> Array:
        """At one place along the last axis, without unpacking the other places."""
        *others, place = dynamic
        length = q.shape[-1]
        place = _from_the_front(place, length)
        byte = jnp.where((place >= 0) & (place < length), place // 2, length)  # or it is dropped
        pairs = data[0].at[index.on((1,) * len(q.shape), [*others, byte])]
        shift = (place % 2 * 4).astype(jnp.uint8)
        codes = mapping.codes(data[1], value.encoding)
        return pairs.set(pairs.get() & 0xF0 >> shift | codes << shift)

    return remap(
        move,
        [q, value],
        q.blocked,
        *dynamic,
        keeps_pairs=index.keeps_pairs,
        move_pairs=set_nibbles if index.along(-1).is_dynamic and are_scalars[-1] else None,
        joins_lines=any(
            shape[new] != q.shape[old] for old, new in zip(q.blocked, blocked, strict=True)
        ),
    )


def _select(axes: list[Any], whole: Array, part: Array, *places: Array) -> Array:
    """On the CPU, XLA copies an FP8 array to scatter into it, but selects in place."""
    is_hit = jnp.ones_like(whole, bool)
    for axis, place in zip(axes, places, strict=True):
        own = lax.broadcasted_iota(jnp.int32, whole.shape, axis)
        is_hit &= own == _from_the_front(place, whole.shape[axis])
    return jnp.where(is_hit, jnp.expand_dims(part, axes), whole)


def _from_the_front(place: Array, length: int) -> Array:
    place = place.astype(jnp.int32)
    return jnp.where(place < 0, place + length, place)


def _as_stored(value: Parts | Array, q: Parts, shape: Shape, blocks: Blocks) -> Parts:
    """A value in the form that the indexed part of q has."""
    format, _, dtype, *_ = q.encoding
    if not isinstance(value, Parts):
        if value.shape != shape:
            value = jnp.zeros(shape, value.dtype).at[...].set(value)  # `set`'s own broadcasting
        rule = arguments.as_scale_rule(None, format, default="rceil")
        scheme = Scheme(format, blocks, rule, tensor_rank=blocks.tensor_rank(len(shape)))
        [stored] = quantize(Quantize((scheme,)), None, value)
        return Parts(stored, Encoding.of(format, blocks, dtype, shape))
    # Values are rounded to the dtype as they are read, so it has to hold those of the other.
    is_exact = value.encoding.dtype in (dtype, np.float32) or (
        (value.encoding.dtype, dtype) == (jnp.bfloat16, np.float32) and not format.has_tensor_scale
    )
    if value.encoding[:2] != (format, blocks) or not is_exact:
        raise ShapingError(
            f"value must be floats, or an MXArray of {format} and {dtype} in {blocks}; got "
            f"{value}, of {value.encoding.dtype}"
        )
    if len(value.shape) > len(shape) and set(value.shape[: -len(shape)]) == {1}:
        value = shaping.reshape(value, value.shape[-len(shape) :])
    value = Parts(value.stored, value.encoding._replace(dtype=dtype))
    return value if value.shape == shape else shaping.broadcast_to(value, shape)


def _parse(q: Parts, given: Any) -> tuple[_Index, list[Any]]:
    outline: list[Any] = []
    dynamic: list[Any] = []
    masks: list[tuple[int, int]] = []  # the number of a dynamic entry, and its mask's length
    for entry in given if isinstance(given, tuple) else (given,):
        if isinstance(entry, slice):
            outline.append((_as_bound(entry.start), _as_bound(entry.stop), _as_bound(entry.step)))
        elif entry is None or entry is Ellipsis:
            outline.append(entry)
        else:
            entry = np.asarray(entry) if isinstance(entry, list | tuple | bool) else entry
            is_mask = not isinstance(entry, int) and getattr(entry, "dtype", None) == np.bool_
            parts = (np.nonzero(entry) if entry.ndim else ()) if is_mask else (entry,)
            masks += enumerate(entry.shape, len(dynamic)) if is_mask else ()
            outline += [_DYNAMIC] * len(parts) or [bool(entry)]
            dynamic += parts
    shape = q.shape
    index, axes = _laid_out(tuple(outline), shape, q.encoding.blocks)
    for number, length in masks:
        if length != shape[axes[number]]:
            raise IndexError(f"a mask must be as long as axis {axes[number]} of {q}; got {length}")
    for entry, axis in zip(dynamic, axes, strict=True):
        is_known = isinstance(entry, int | np.integer) and isinstance(shape[axis], int)
        if is_known and not -shape[axis] <= entry < shape[axis]:  # JAX would clamp or drop it.
            raise IndexError(f"index {entry} is out of range for axis {axis} of {q}")
    return index, dynamic


@functools.lru_cache(maxsize=1024)
def _laid_out(outline: tuple[Any, ...], shape: Shape, blocks: Blocks) -> tuple[_Index, list[int]]:
    """The index, and the axis of each of its dynamic entries."""
    spare = len(shape) - sum(isinstance(entry, tuple | str) for entry in outline)
    dots = outline.count(...)
    if spare < 0 or dots > 1:
        raise IndexError(
            f"an index may cover each of the {len(shape)} axes of this MXArray once, with at most "
            f"one '...'; got {len(shape) - spare} entries and {dots} of those"
        )
    axes, items = iter(range(len(shape))), []
    for entry in outline + (...,) * (spare and not dots):
        if entry is Ellipsis and spare:
            items += [_Item(next(axes), _WHOLE) for _ in range(spare)]
        else:
            items.append(_Item(next(axes) if isinstance(entry, tuple | str) else None, entry))
    index = _Index(tuple(items), shape)
    for axis in blocks.axes:
        if not index.takes_whole(axis, blocks.size):
            item = index.along(axis)
            raise ShapingError(
                f"along axis {item.axis} of an MXArray of shape {shape} in {blocks}, an index must "
                "be a slice of whole blocks with step 1; got "
                f"{'integers' if item.is_dynamic else slice(*item.static)}. Dequantize first."
            )
    return index, [item.axis for item in items if item.axis is not None and item.is_dynamic]


def _as_bound(bound: Any) -> Any:
    if bound is None or type(bound) is int:
        return bound
    if isinstance(bound, jax.core.Tracer):
        raise IndexError(
            f"a slice must have static bounds; got {bound}. For a traced start, index with "
            "start + jnp.arange(length)."
        )
    return bound if jax.export.is_symbolic_dim(bound) else operator.index(bound)
