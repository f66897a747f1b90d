"""The one mapping behind all shaping: what is done to the values is done to each leaf.

A leaf has the rank of the values, and each of its entries covers some elements along each axis:
its *grain*. A *move* is called as `move(grain, leaves, *indices)`, with one leaf of each operand.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_mxquant._arrays import leaves
from jax_mxquant._backends import sharding
from jax_mxquant._backends.xla.fusion import boundary
from jax_mxquant._numerics import axes, packing
from jax_mxquant._primitives.quantize import dequantize
from jax_mxquant._spec import encodings
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.schemes import Blocks, Shape

Grain: TypeAlias = tuple[int | None, ...]  # None where one entry covers the whole axis
Move: TypeAlias = Callable[..., Array]


class ShapingError(ValueError, IndexError):
    """The result could be stored only by quantizing again."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parts:
    """The contents of an `MXArray`."""

    stored: Stored
    encoding: Encoding = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return self.encoding.shape(self.stored.data)

    @property
    def blocked(self) -> list[int]:
        """The blocked axes, counted from the front."""
        return [axis + len(self.shape) for axis in self.encoding.blocks.axes]

    def __str__(self) -> str:
        format, blocks, *_ = self.encoding
        return f"an MXArray of {format}{list(self.shape)} in {blocks}"


def coarse(length: int, each: int | None) -> int:
    """The length of an axis in a leaf of that grain."""
    return 1 if each is None else (length + each - 1) // each


def result_type(move: Move, operands: Sequence[Parts], *indices: Any) -> ShapedArray:
    """That of the move on the values, which also raises what JAX has to say against it."""

    def on_values(operands: Sequence[Parts], *indices: Any) -> Array:
        values = [dequantize(q.encoding, q.stored) for q in operands]
        return move((1,) * values[0].ndim, values, *indices)

    return jax.make_jaxpr(on_values)(operands, *indices).out_avals[0]


def remap(
    move: Move,
    operands: Sequence[Parts],
    blocked: Sequence[int],
    *indices: Any,
    keeps_pairs: bool,
    move_pairs: Callable[..., Array] | None = None,
    splits_lines: bool = False,
    joins_lines: bool = False,
) -> Parts:
    """Applies a move that keeps blocks whole, and leaves them along the axes `blocked`.

    Args:
      keeps_pairs: whether two FP4 elements that share a byte still do. If not, they are unpacked,
        or `move_pairs(leaves, *indices)` gives the packed result.
      splits_lines: whether a line of blocks, which has one tensor scale, becomes several.
      joins_lines: whether several become one. The result must then pass through `settled`.
    """
    for q in operands:
        leaves.check(q.stored, q.encoding)
    like, (format, blocks, dtype, *_) = result_type(move, operands, *indices), operands[0].encoding
    shape, old = like.shape, range(-len(operands[0].shape), 0)
    new = Blocks(tuple(sorted(axis % len(shape) - len(shape) for axis in blocked)), blocks.size)
    types = encodings.stored_types(shape, format, new)
    if joins_lines and format.has_tensor_scale:
        types = types._replace(tensor_scale=types.tensor_scale.update(shape=types.scale.shape))
    ones, per_block = (1,) * len(old), tuple(map(blocks.granule, old))
    encodings_of = [q.encoding for q in operands]

    def elements(data: list[Array], *indices: Any) -> Array:
        if jnp.issubdtype(format.element.storage, jnp.floating):
            return _as_bytes(partial(move, ones), data, indices)
        if not format.packed:
            return move(ones, data, *indices)
        if keeps_pairs:
            return move((*ones[1:], 2), data, *indices)
        if move_pairs:
            return move_pairs(data, *indices)
        moved = move(ones, list(map(codes, data, encodings_of)), *indices)
        return packing.pack_all(boundary(moved & 15))  # A gather may fill with wider bytes.

    def tensor_scales(lines: list[Array], scales: list[Array], *indices: Any) -> Array:
        if not (splits_lines or joins_lines):
            return move(tuple(None if axis in blocks.axes else 1 for axis in old), lines, *indices)
        spread = [jnp.broadcast_to(a, b.shape) for a, b in zip(lines, scales, strict=True)]
        moved = move(per_block, spread, *indices)
        return moved if joins_lines else _first_of_each_line(moved, new)

    def all_leaves(stored: list[Stored], *indices: Any) -> Stored:
        data, scales, lines = map(list, zip(*stored, strict=True))
        return Stored(
            elements(data, *indices),
            move(per_block, scales, *indices),
            tensor_scales(lines, scales, *indices) if format.has_tensor_scale else None,
        )

    results = jax.tree.map(lambda x: sharding.result_type(like, x.shape, x.dtype), types)
    stored = sharding.automatically(all_leaves, results, [q.stored for q in operands], *indices)
    return Parts(stored, Encoding.of(format, new, dtype, shape))


def settled(q: Parts) -> Parts:
    """Gives each line of blocks one tensor scale again, if all its blocks have the same."""
    each, blocks = q.stored.tensor_scale, q.encoding.blocks
    if each is None or each.shape == blocks.line_shape(q.shape):
        return q
    lines = _first_of_each_line(each, blocks)
    is_traced = isinstance(each, jax.core.Tracer)
    if is_traced or (each != lines).any():
        raise ShapingError(
            f"{q} has one tensor scale along that axis, but its blocks would come from rows whose "
            f"tensor scales {'may differ under a trace' if is_traced else 'differ'}. Dequantize "
            "first."
        )
    return Parts(q.stored._replace(tensor_scale=lines), q.encoding)


def codes(data: Array, encoding: Encoding) -> Array:
    """Packed elements, one in each byte."""
    return axes.first(packing.unpack(data), encoding.shape(data)[-1], -1)


def _first_of_each_line(each: Array, blocks: Blocks) -> Array:
    if not each.size:
        return jnp.ones_like(each, shape=blocks.line_shape(each.shape))
    return jax.lax.slice(each, (0,) * each.ndim, blocks.line_shape(each.shape))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_bytes(move: Callable[..., Array], data: list[Array], indices: Any) -> Array:
    """As floats, XLA would convert all of the elements to move a few."""
    if indices:  # Tied to these, the bytes cannot be computed ahead of a loop, which is a copy.
        data, indices = jax.lax.optimization_barrier((data, indices))
    return move([leaf.view(jnp.uint8) for leaf in data], *indices).view(data[0].dtype)


@_as_bytes.defjvp
def _as_bytes_jvp(move: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    # A bitcast has the derivative zero. This must not, or a gradient would vanish in silence.
    data, indices = primals
    _, tangent = jax.jvp(lambda data: move(data, *indices), (data,), tangents[:1])
    return _as_bytes(move, data, indices), tangent
