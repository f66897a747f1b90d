"""Pure JAX: runs everywhere, and is written for the vectorizer of XLA's CPU backend.

There are two passes, one for the scales and one for the elements. Each has to fuse into loops
that LLVM vectorizes; a loop that it gives up on is ten times slower. Neither pads the input,
which would copy it.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant import codec, layout, noise
from jax_mxquant.formats import Format
from jax_mxquant.fusion import boundary
from jax_mxquant.scheme import Blocks, Scheme, Shape
from jax_mxquant.task import Form, Task

_LANES = 8
# XLA stores the whole operand of a longer reduction before it reduces it.
_LONGEST_FUSED_REDUCTION = 32


def run(task: Task, x: Array, seeds: Array | None) -> list[Array]:
    if task.form is Form.FAKE:
        operands = _operands(x, _scales(x, task.scheme), seeds, task.scheme.blocks)
        return [codec.round_trip(task.scheme, x.dtype, codec.float32_bits(x), *operands)]
    results = [result for scheme in task.schemes for result in _quantize(x, seeds, scheme)]
    return task.arrange(results, x.shape)


def dequantize(
    data: Array, scale: Array, format: Format, blocks: Blocks, shape: Shape, dtype: np.dtype
) -> Array:
    def decode(codes: Array, scales: Array) -> Array:
        return codec.decode(codes.astype(jnp.int32), scales.astype(jnp.int32), format, dtype)

    def decode_pairs(codes: Array, scales: Array) -> Array:
        pairs = (layout.split_axis(each, -1, 2) for each in (codes, scales))
        return layout.merge_axes(boundary(decode(*pairs)), -1)

    codes, scales = data.view(jnp.uint8), layout.repeat(scale, blocks, shape)
    if not format.packed:
        return _block_by_block(decode, [codes, scales], blocks)
    nibbles = layout.unpack(codes)
    if shape[-1] % _pair_run(blocks) == 0 and (-1 not in blocks.axes or blocks.size % 2 == 0):
        return _block_by_block(decode_pairs, [nibbles, scales], blocks)
    # Ragged pairs do not vectorize, so they are unpacked in a pass of their own.
    codes = layout.merge_axes(boundary(layout.split_axis(nibbles, -1, 2)), -1)
    return decode(layout.first(codes, shape[-1], -1), scales)


def _quantize(x: Array, seeds: Array | None, scheme: Scheme) -> tuple[Array, Array]:
    def encode(values: Array, *others: Array) -> Array:
        codes = codec.encode(scheme, codec.float32_bits(values), *others)
        return codes.astype(jnp.uint8).view(scheme.format.storage)

    def encode_pairs(*runs: Array) -> Array:
        values, scales, *draws = (
            layout.split_axis(layout.pad_to_multiple(r, 2, -1), -1, 2) for r in runs
        )
        even, odd = (
            codec.encode(
                scheme,
                bits,
                scales[..., 0 if shared else parity],
                *(each[..., parity] for each in draws),
            )
            for parity, bits in enumerate(_pair_bits(values))
        )
        return layout.merge_axes(boundary(layout.pack(even, odd)), -1)

    scale, blocks = _scales(x, scheme), scheme.blocks
    shared = -1 in blocks.axes and blocks.size % 2 == 0  # whether a pair has one scale
    operands = [x, *_operands(x, scale, seeds, blocks)]
    if not scheme.format.packed:
        return _block_by_block(encode, operands, blocks), scale
    # Pairs vectorize only while their scale is a constant, so a ragged end gets its own loop.
    data = layout.in_runs(encode_pairs, operands, -1, _pair_run(blocks))
    return layout.first(data, (x.shape[-1] + 1) // 2, -1), scale


def _operands(x: Array, scale: Array, seeds: Array | None, blocks: Blocks) -> list[Array]:
    """The codec's operands besides x, in its shape. Fusion sees that they are never stored."""
    scales = layout.repeat(scale, blocks, x.shape).astype(jnp.int32)
    return [scales] if seeds is None else [scales, noise.uniform(noise.counters(seeds, x.shape)[0])]


def _block_by_block(compute: Callable[..., Array], operands: list[Array], blocks: Blocks) -> Array:
    """Makes whole blocks along the last axis the inner loop, which then has one scale."""
    if -1 not in blocks.axes or operands[0].shape[-1] % blocks.size != 0 or not operands[0].size:
        return compute(*operands)
    result = compute(*(layout.split_axis(each, -1, blocks.size) for each in operands))
    return layout.merge_axes(boundary(result), -1)


def _pair_run(blocks: Blocks) -> int:
    """The shortest run along the last axis that holds whole blocks and whole pairs."""
    return math.lcm(2, blocks.size) if -1 in blocks.axes else 2


def _pair_bits(pairs: Array) -> list[Array]:
    """`codec.float32_bits` of the first and the second number of each pair."""
    if pairs.dtype.itemsize == 4 or any(map(jax.export.is_symbolic_dim, pairs.shape)):
        return [codec.float32_bits(pairs[..., parity]) for parity in range(2)]
    # One load of a word vectorizes where two strided loads do not.
    word = lax.bitcast_convert_type(pairs.view(jnp.uint16), jnp.uint32)
    return [codec.widen(half, pairs.dtype) for half in (word & 0xFFFF, word >> 16)]


def _scales(x: Array, scheme: Scheme) -> Array:
    largest = codec.widen(block_maxima(codec.magnitude_bits(x), scheme.blocks), x.dtype)
    return boundary(codec.scale_bytes(largest, scheme, x.dtype).astype(jnp.uint8))


def block_maxima(x: Array, blocks: Blocks) -> Array:
    """The largest of each block of unsigned integers."""
    for axis in blocks.axes:
        x = layout.in_runs(partial(_max, axis=axis), [x], axis, blocks.size)
    return x


def _max(x: Array, axis: int) -> Array:
    length = x.shape[axis]
    if axis == -1 and length > _LANES and length % _LANES == 0:
        # Whole vectors are compared first, and then the lanes of one.
        return _max(layout.split_axis(x, -1, _LANES), -2).max(-1)
    steps = range(_LONGEST_FUSED_REDUCTION, 1, -1)
    step = next((step for step in steps if length % step == 0), length)
    if step == length:
        return boundary(x.max(axis, initial=0))
    return _max(_max(layout.split_axis(x, axis, step), axis), axis)
