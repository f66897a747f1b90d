"""Products of operands as they lie, with no thought for a mesh."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant import _compat
from jax_mxquant._backends.xla.dequantize import values
from jax_mxquant._backends.xla.dot import fused, ragged
from jax_mxquant._backends.xla.dot.chunked import ChunkedProduct, exchanged
from jax_mxquant._backends.xla.dot.window import CHUNK, Window
from jax_mxquant._backends.xla.fusion import boundary, not_before
from jax_mxquant._compat import Target
from jax_mxquant._numerics.groups import Bounds
from jax_mxquant._spec.products import LHS, RHS, SIDES, Dot, Ragged

_LARGE = 64  # along each side of both operands, from which bfloat16 instructions pay


def stored_side(request: Dot, lhs: Any, rhs: Any) -> int | None:
    """The side that stays packed: of two stored ones, the larger."""
    sides = [side for side in (RHS, LHS) if request.encodings[side]]
    if request.ragged:
        return RHS if request.ragged is Ragged.KEPT and RHS in sides else None
    if request.saved:  # The forward pass held it unpacked too, and one product is faster.
        return None
    if len(sides) == 2 and is_static(lhs, rhs) and lhs.data.size > rhs.data.size:
        return LHS
    return sides[0] if sides else None


def is_static(*operands: Any) -> bool:
    return not any(jax.export.is_symbolic_dim(leaf.size) for leaf in jax.tree.leaves(operands))


def multiply(request: Dot, target: Target, lhs: Any, rhs: Any, bounds: Bounds | None) -> Array:
    pair, side = (lhs, rhs), stored_side(request, lhs, rhs)
    in_loops = target.platforms == ("cpu",) and is_static(lhs, rhs)

    def array(side: int) -> Array:
        encoding = request.encodings[side]
        return values(encoding, pair[side], encoding.dtype) if encoding else pair[side]

    if any(0 in request.shape(side, pair[side]) for side in SIDES):
        result = request.result_types(lhs, rhs, None, bounds and bounds.ends)
        return jnp.zeros_like(jax.tree.leaves(lhs)[0], result.dtype, result.shape)
    if bounds is None:
        if in_loops:
            pair = _decoded_late(request, LHS, pair), _decoded_late(request, RHS, pair)
        if side is None:
            return dense(request, target, array(LHS), array(RHS))
        if in_loops:
            window = Window.over(pair[side], request.encodings[side])
            return _stored(request, side, array(1 - side), window)
        if fused.is_one_token(request, 1 - side, request.shape(1 - side, pair[1 - side])):
            return fused.multiply(request, side, array(1 - side), array(side))
        return dense(request, target, array(LHS), array(RHS))
    rounding = request.step.roundings[RHS]
    window = Window.over(
        rhs, request.encodings[RHS], rounding and rounding.scheme(request.axes[RHS], 3)
    )
    if not in_loops:
        return _ragged_dot(request, array(LHS), window.values() if rounding else array(RHS), bounds)
    if request.ragged is Ragged.SUMMED:
        return ragged.one_matrix_each(request, array(LHS), array(RHS), bounds)
    return ragged.each_by_its_matrix(request, array(LHS), window, bounds)


def _decoded_late(request: Dot, side: int, pair: tuple[Any, Any]) -> Any:
    """A stored operand that may be decoded whole waits for the other one."""
    operand, other = pair[side], pair[1 - side]
    if not request.encodings[side] or request.encodings[1 - side]:
        return operand
    is_whole = request.saved or math.prod(request.shape(side, operand)) <= 2 * CHUNK
    return operand._replace(scale=not_before(other, operand.scale)) if is_whole else operand


def operand_dtype(request: Dot, target: Target, lhs: Any, rhs: Any) -> Any:
    """In which to multiply. On a CPU that is float32, unless bfloat16 has its own instructions."""
    if lhs.dtype != rhs.dtype:
        return jnp.float32
    if "cpu" not in target.platforms:
        return lhs.dtype
    is_large = is_static(lhs, rhs) and all(
        math.prod(x.shape[axis] for axis in part) >= _LARGE
        for x, axes in zip((lhs, rhs), request.axes, strict=True)
        for part in (axes.kept, axes.summed)
    )
    pays = lhs.dtype == jnp.bfloat16 and is_large and not target.for_export
    is_simple = target.devices == 1 and lhs.ndim == rhs.ndim == 2
    return lhs.dtype if pays and _compat.cpu_multiplies_bfloat16(is_simple) else jnp.float32


def dense(request: Dot, target: Target, lhs: Array, rhs: Array, out_sharding: Any = None) -> Array:
    is_local = target.devices == 1 and target.platforms == ("cpu",) and not out_sharding
    left, right = request.axes
    are_matrices = left.are_foldable and right.are_foldable and not left.batch
    if is_local and are_matrices and max(lhs.ndim, rhs.ndim) > 2:
        pair = lhs.reshape(left.folded_shape(lhs.shape)), rhs.reshape(right.folded_shape(rhs.shape))
        shape = request.by_result_axis(lhs.shape, rhs.shape)
        return dense(request.folded(), target, *pair).reshape(shape)
    dtype = operand_dtype(request, target, lhs, rhs)
    lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    if left.summed[-1] < left.kept[-1] and not out_sharding:
        lhs = boundary(lhs)  # XLA will transpose it, which is slow in a loop that does more.
    if unreduced := out_sharding and out_sharding.spec.unreduced:
        lhs, rhs = _compat.ending_in_a_sum(lhs), _compat.ending_in_a_sum(rhs)
    dimensions, precision = request.dimension_numbers, request.precision
    result = lax.dot_general(
        lhs, rhs, dimensions, precision, jnp.float32, out_sharding=out_sharding
    )
    if dtype == jnp.bfloat16 and is_local:
        result = _compat.apart_from_later_transposes(result)
    if request.gain > 1 and unreduced:
        placed = jax.P(*_compat.spec_partitions(out_sharding.spec), reduced=unreduced)
        result *= jax.sharding.reshard(jnp.full(result.shape, request.gain, jnp.float32), placed)
    elif request.gain > 1:
        result *= request.gain
    return result.astype(request.dtype)


def _stored(request: Dot, side: int, x: Array, window: Window) -> Array:
    product = ChunkedProduct(
        request.axes[1 - side], request.axes[side], request.precision, request.gain
    )
    result = product(x.astype(jnp.float32), window, request.dtype)
    batch, kept, _ = map(len, product.x_axes)
    return result if side == RHS else exchanged(result, batch, kept)


def _ragged_dot(request: Dot, lhs: Array, rhs: Array, bounds: Bounds) -> Array:
    """XLA's own, whose groups start at row 0, and which leaves later rows undefined."""
    if lhs.dtype != rhs.dtype:
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    rows = lax.broadcasted_iota(jnp.int32, (lhs.shape[0], 1), 0)
    inside = (bounds.starts[0] <= rows) & (rows < bounds.ends[-1])
    sizes = jnp.diff(bounds.ends, prepend=jnp.int32(0))
    by_matrix = request.ragged is Ragged.KEPT
    if not by_matrix:
        lhs, rhs = jnp.where(inside, lhs, 0), jnp.where(inside, rhs, 0)
    dimensions = lax.RaggedDotDimensionNumbers(request.dimension_numbers, [0], [0] * by_matrix)
    result = lax.ragged_dot_general(lhs, rhs, sizes, dimensions, request.precision, jnp.float32)
    result = jnp.where(inside, result, 0) if by_matrix else result
    return (result * request.gain).astype(request.dtype)
