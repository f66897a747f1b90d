"""Quantizes in two passes: one for the scales, and one for the elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant._backends.xla import fusion
from jax_mxquant._backends.xla.dequantize import factors_over
from jax_mxquant._backends.xla.fusion import boundary
from jax_mxquant._compat import Target
from jax_mxquant._numerics import axes, codec, floats, noise, packing, scales
from jax_mxquant._spec.encodings import Stored
from jax_mxquant._spec.requests import Quantize, RoundTrip
from jax_mxquant._spec.schemes import Blocks, Scheme

_LANES = 8
# XLA stores the whole operand of a longer reduction before it reduces it.
_LONGEST_FUSED_REDUCTION = 32


def quantize(request: Quantize, target: Target, x: Array, seeds: Array | None) -> list[Any]:
    stored = [_quantize(scheme, target, x, seeds) for scheme in request.schemes]
    return packing.arrange(request, stored, x.shape)


def round_trip(request: RoundTrip, target: Target, x: Array, seeds: Array | None) -> Array:
    scheme = request.scheme
    if not fusion.is_worth_a_branch(target, x.size):
        return rounded(scheme, x, seeds)
    largest = _maxima(scheme, x)
    chosen = _scales(scheme, largest, x.dtype)
    factors = scales.of(scheme.format).factors(*chosen).astype(jnp.int32)
    is_ordinary = (largest == 0) | codec.is_ordinary(scheme.format, x.dtype, factors)

    def walk(way: Callable[..., Array]) -> Array:
        operands = [x, *_beside_x(scheme, x, seeds, *chosen)]
        return fusion.block_by_block(partial(_round, way, scheme), operands, scheme.blocks)

    ways = codec.round_trip_ordinary, codec.round_trip
    return lax.cond(is_ordinary.all(), *(partial(walk, way) for way in ways))


def rounded(scheme: Scheme, x: Array, seeds: Array | None = None) -> Array:
    chosen = _scales(scheme, _maxima(scheme, x), x.dtype)
    return _round(codec.round_trip, scheme, x, *_beside_x(scheme, x, seeds, *chosen))


def _round(way: Callable[..., Array], scheme: Scheme, x: Array, *others: Array) -> Array:
    return way(scheme, x.dtype, floats.float32_bits(x), *others)


def _quantize(scheme: Scheme, target: Target, x: Array, seeds: Array | None) -> Stored:
    scale, tensor_scale = _scales(scheme, _maxima(scheme, x), x.dtype)
    operands = [x, *_beside_x(scheme, x, seeds, scale, tensor_scale)]
    if scheme.format.packed:
        # Pairs vectorize only while their scale is a constant, so a ragged end gets its own loop.
        run = fusion.pair_run(scheme.blocks)
        # The pairs of one block of 16 fill half a vector. Two blocks might lie on two devices.
        if run == 2 * _LANES and x.shape[-1] % (2 * run) == 0 and target.devices == 1:
            run *= 2
        data = axes.in_runs(partial(_encode_pairs, scheme), operands, -1, run)
        data = axes.first(data, (x.shape[-1] + 1) // 2, -1)
    else:
        data = fusion.block_by_block(partial(_encode_bytes, scheme), operands, scheme.blocks)
    if tensor_scale is not None:
        tensor_scale = jnp.broadcast_to(tensor_scale, scheme.blocks.line_shape(x.shape))
    return Stored(data, scale, tensor_scale)


def _beside_x(
    scheme: Scheme, x: Array, seeds: Array | None, scale: Array, tensor_scale: Array | None
) -> list[Array]:
    """The codec's factors and any noise, in x's shape. Fusion sees that they are never stored."""
    factors = factors_over(x.shape, scheme.format, scheme.blocks, scale, tensor_scale)
    if seeds is None:
        return [factors]
    return [factors, noise.uniform(noise.counters(seeds, x.shape)[0])]


def _encode_bytes(scheme: Scheme, x: Array, *others: Array) -> Array:
    codes = codec.encode(scheme, floats.float32_bits(x), *others)
    return codes.astype(jnp.uint8).view(scheme.format.element.storage)


def _encode_pairs(scheme: Scheme, *runs: Array) -> Array:
    """Encodes the even and the odd elements side by side, so that a lane makes a whole byte."""
    x, factors, *draws = (axes.split(axes.pad_to_multiple(run, 2, -1), -1, 2) for run in runs)
    block, pairs = scheme.blocks.granule(-1), x.shape[-2]

    def encode(parity: int, bits: Array) -> Array:
        factor = factors[..., parity * (block % 2)]  # In a block of even length, a pair has one.
        if (block, pairs) == (2 * _LANES, 2 * _LANES):
            in_first = lax.broadcasted_iota(jnp.int32, factor.shape, factor.ndim - 1) < _LANES
            factor = jnp.where(in_first, factor[..., :1], factor[..., -1:])
        return codec.encode(scheme, bits, factor, *(each[..., parity] for each in draws))

    even, odd = _pair_bits(x)
    return axes.merge(boundary(packing.pack(encode(0, even), encode(1, odd))), -1)


def _pair_bits(pairs: Array) -> list[Array]:
    """`floats.float32_bits` of the first and the second number of each pair."""
    if pairs.dtype.itemsize == 4 or any(map(jax.export.is_symbolic_dim, pairs.shape)):
        return [floats.float32_bits(pairs[..., parity]) for parity in range(2)]
    # One load of a word vectorizes where two strided loads do not.
    word = lax.bitcast_convert_type(pairs.view(jnp.uint16), jnp.uint32)
    return [floats.widen(half, pairs.dtype) for half in (word & 0xFFFF, word >> 16)]


def _maxima(scheme: Scheme, x: Array) -> Array:
    """The float32 bits of each block's largest magnitude."""
    largest = block_maxima(floats.magnitude_bits(x), scheme.blocks)
    if scheme.format.has_tensor_scale:  # They are then read twice.
        largest = boundary(largest)
    return floats.widen(largest, x.dtype)


def _scales(scheme: Scheme, largest: Array, dtype: Any) -> tuple[Array, Array | None]:
    scale, tensor_scale = scales.of(scheme.format).choose(largest, scheme, dtype)
    return boundary(scale.astype(jnp.uint8)), tensor_scale


def block_maxima(x: Array, blocks: Blocks) -> Array:
    """The largest of each block of unsigned integers."""
    for axis in blocks.axes:
        x = axes.in_runs(partial(_max, axis=axis), [x], axis, blocks.size)
    return x


def _max(x: Array, axis: int) -> Array:
    length = x.shape[axis]
    if axis == -1 and length == 2 * _LANES:  # Comparing two vectors would leave half to store.
        return boundary(axes.split(x, -1, 4).max(-1)).max(-1)
    if axis == -1 and length > _LANES and length % _LANES == 0:
        # Whole vectors are compared first, and then the lanes of one.
        return _max(axes.split(x, -1, _LANES), -2).max(-1)
    steps = range(_LONGEST_FUSED_REDUCTION, 1, -1)
    step = next((step for step in steps if length % step == 0), length)
    if step == length:
        return boundary(x.max(axis, initial=0))
    return _max(_max(axes.split(x, axis, step), axis), axis)
