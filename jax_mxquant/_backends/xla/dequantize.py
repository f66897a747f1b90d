"""Dequantizes in one pass."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._backends.xla import fusion
from jax_mxquant._backends.xla.fusion import boundary
from jax_mxquant._compat import Target
from jax_mxquant._numerics import axes, codec, packing, scales
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.formats import Format
from jax_mxquant._spec.requests import Dequantize
from jax_mxquant._spec.schemes import Blocks, Shape


def dequantize(request: Dequantize, target: Target, stored: Stored) -> Array:
    """It takes a shorter way if all scales are ordinary."""
    encoding, dtype = request.encoding, request.dtype
    format, exact = encoding.format, partial(values, encoding, stored, dtype)
    if not fusion.is_worth_a_branch(target, math.prod(encoding.shape(stored.data))):
        return exact()
    factors = scales.of(format).factors(stored.scale, stored.tensor_scale).astype(jnp.int32)
    quick = partial(decoded, partial(codec.decode_ordinary, format, dtype), encoding, stored)
    return lax.cond(codec.is_ordinary(format, dtype, factors).all(), quick, exact)


def values(encoding: Encoding, stored: Stored, dtype: np.dtype) -> Array:
    return decoded(partial(codec.decode, encoding.format, dtype), encoding, stored)


def decoded(decode: Callable[[Array, Array], Array], encoding: Encoding, stored: Stored) -> Array:
    """Walks an array, and hands `decode` each element's code and factor."""
    format, blocks = encoding.format, encoding.blocks
    shape, codes = encoding.shape(stored.data), stored.data.view(jnp.uint8)
    factors = factors_over(shape, format, blocks, stored.scale, stored.tensor_scale)

    def decode_pairs(*operands: Array) -> Array:
        return axes.merge(boundary(decode(*(axes.split(each, -1, 2) for each in operands))), -1)

    if not format.packed:
        return fusion.block_by_block(decode, [codes, factors], blocks)
    nibbles = packing.unpack(codes)
    if shape[-1] % fusion.pair_run(blocks) == 0 and (-1 not in blocks.axes or blocks.size % 2 == 0):
        return fusion.block_by_block(decode_pairs, [nibbles, factors], blocks)
    # Ragged pairs do not vectorize, so they are unpacked in a pass of their own.
    codes = axes.merge(boundary(axes.split(nibbles, -1, 2)), -1)
    return decode(axes.first(codes, shape[-1], -1), factors)


def factors_over(
    shape: Shape, format: Format, blocks: Blocks, scale: Array, tensor_scale: Array | None
) -> Array:
    """The codec's factor for each element of an array of `shape`."""
    factors = scales.of(format).factors(scale, tensor_scale)
    if factors is not scale:  # Otherwise each element would compute its own.
        factors = boundary(factors)
    return axes.repeat(factors, blocks, shape).astype(jnp.int32)
