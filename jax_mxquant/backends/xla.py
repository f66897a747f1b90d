"""Pure JAX: runs everywhere, and is written for the vectorizer of XLA's CPU backend.

There are two passes, one for the scales and one for the elements. Each has to fuse into one
loop that LLVM vectorizes; a loop that it gives up on is ten times slower. Neither pads the
input, which would copy it.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant import codec, layout, noise
from jax_mxquant.formats import Format
from jax_mxquant.scheme import Blocks, Scheme, Shape
from jax_mxquant.task import Form, Task

# XLA stores the whole operand of a longer reduction before it reduces it.
_LONGEST_FUSED_REDUCTION = 32


def run(task: Task, x: Array, seeds: Array | None) -> list[Array]:
    if task.form is Form.FAKE:
        return [_fake_quantize(x, seeds, task.scheme)]
    results = [result for scheme in task.schemes for result in _quantize(x, seeds, scheme)]
    return task.arrange(results, x.shape)


def dequantize(
    data: Array, scale: Array, format: Format, blocks: Blocks, shape: Shape, dtype: np.dtype
) -> Array:
    codes = data.view(jnp.uint8)
    if format.packed:
        codes = layout.merge_axes(jnp.stack(layout.unpack(codes), -1), -1)
        codes = layout.first(codes, shape[-1], -1)
    scales = layout.repeat(scale, blocks, shape)
    return codec.decode(codes.astype(jnp.int32), scales.astype(jnp.int32), format, dtype)


def block_maxima(x: Array, blocks: Blocks) -> Array:
    """The largest of each block of unsigned integers."""
    if blocks.axes[0] == -1:  # Lanes of 32 bits reduce faster among themselves.
        x = x.astype(jnp.int32)
    for axis in blocks.axes:
        size = blocks.size
        while size > 1:
            step = next((n for n in range(_LONGEST_FUSED_REDUCTION, 1, -1) if size % n == 0), size)
            x = layout.in_runs(partial(jnp.max, axis=axis, initial=0), [x], axis, step)
            size //= step
    return x


def _scales(x: Array, scheme: Scheme) -> Array:
    largest = codec.widen(block_maxima(codec.magnitude_bits(x), scheme.blocks), x.dtype)
    # The barrier keeps the scale rule out of the loop over elements.
    return lax.optimization_barrier(codec.scale_bytes(largest, scheme, x.dtype).astype(jnp.uint8))


def _operands(x: Array, scale: Array, seeds: Array | None, blocks: Blocks) -> list[Array]:
    """The codec's operands besides x, in its shape. Fusion sees that they are never stored."""
    scales = layout.repeat(scale, blocks, x.shape).astype(jnp.int32)
    return [scales] if seeds is None else [scales, noise.uniform(noise.counters(seeds, x.shape)[0])]


def _fake_quantize(x: Array, seeds: Array | None, scheme: Scheme) -> Array:
    operands = _operands(x, _scales(x, scheme), seeds, scheme.blocks)
    return codec.round_trip(scheme, x.dtype, codec.float32_bits(x), *operands)


def _quantize(x: Array, seeds: Array | None, scheme: Scheme) -> tuple[Array, Array]:
    scale = _scales(x, scheme)
    operands = _operands(x, scale, seeds, scheme.blocks)
    if not scheme.format.packed:
        codes = codec.encode(scheme, codec.float32_bits(x), *operands)
        return codes.astype(jnp.uint8).view(scheme.format.storage), scale

    def encode_pairs(*runs: Array) -> Array:
        values, *others = (layout.split_axis(layout.pad_to_multiple(r, 2, -1), -1, 2) for r in runs)
        even, odd = (
            codec.encode(scheme, bits, *(other[..., parity] for other in others))
            for parity, bits in enumerate(_pair_bits(values))
        )
        # The barrier keeps a run as the inner loop, in which the scale is a constant.
        return layout.merge_axes(lax.optimization_barrier(layout.pack(even, odd)), -1)

    run = math.lcm(2, scheme.blocks.size) if -1 in scheme.blocks.axes else 2
    data = layout.in_runs(encode_pairs, [x, *operands], -1, run)
    return layout.first(data, (x.shape[-1] + 1) // 2, -1), scale


def _pair_bits(pairs: Array) -> list[Array]:
    """`codec.float32_bits` of the first and the second number of each pair."""
    if pairs.dtype.itemsize == 4 or any(map(jax.export.is_symbolic_dim, pairs.shape)):
        return [codec.float32_bits(pairs[..., parity]) for parity in range(2)]
    # One load of a word vectorizes where two strided loads do not.
    word = lax.bitcast_convert_type(pairs.view(jnp.uint16), jnp.uint32)
    return [codec.widen(half, pairs.dtype) for half in (word & 0xFFFF, word >> 16)]
