"""GPTQ (arXiv 2210.17323): a weight's input channels are rounded one at a time, and later channels
make up for the errors of earlier ones.

For inputs X, an error E in the weight costs |X E|^2 = |R^T E|^2, where X^T X = R R^T and R is upper
triangular. Row k of R^T E holds only the errors up to channel k. So that row is least if channel k
is rounded from its weight plus sum(R[j, k] / R[k, k] * E[j] for j < k).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant._numerics import codec, floats, scales
from jax_mxquant._spec.schemes import Scheme

# Of the channels' mean square. The paper's 1% carries over less well to other kinds of text.
_DAMPING = 0.1
_OUTLIER = 100  # times the median. In that mean, a strong channel counts no more.


@partial(jax.jit, static_argnums=0)
def round_matrix(
    scheme: Scheme, weight: Array, gram: Array, tokens: Array, tensor_scales: Array | None
) -> tuple[Array, Array]:
    """Codes and scale bytes for `weight[K, N]`, in whole blocks along K.

    Args:
      gram: X^T X, for inputs X of that many `tokens`.
      tensor_scales: for NVFP4, one for each block.
    """
    size, arithmetic = scheme.blocks.size, scales.of(scheme.format)
    blocks, channels = _strongest_first(gram, size)
    shares = _shares(gram[channels][:, channels], tokens)
    exact = weight[channels].astype(jnp.float32)

    def round_block(errors: Array, own: Any) -> tuple[Array, Any]:
        start, tensor_scale = own
        inflow = lax.dynamic_slice_in_dim(shares, start, size, axis=1)
        inner, block = (lax.dynamic_slice_in_dim(each, start, size) for each in (inflow, exact))
        owed = jnp.matmul(inflow.T, errors, precision="highest")
        # The scale is chosen for the best values that the block could have, unrounded.
        best = _shifted(block, jax.scipy.linalg.solve_triangular(inner, owed, trans="T"))
        largest = floats.magnitude_bits(best).max(0).astype(jnp.int32)
        scale, _ = arithmetic.choose(largest, scheme, weight.dtype, tensor_scale)
        factor = arithmetic.factors(scale, tensor_scale)

        def round_channel(owed: Array, k: Array) -> tuple[Array, Any]:
            bits = floats.as_bits(_shifted(block[k], owed[k]))
            rounded = codec.round_trip(scheme, weight.dtype, bits, factor).astype(jnp.float32)
            error = jnp.where(arithmetic.is_nan(factor), 0, block[k] - rounded)
            codes = codec.encode(scheme, bits, factor).astype(jnp.uint8)
            return owed + jnp.outer(inner[k], error), (codes, error)

        _, (codes, new) = lax.scan(round_channel, owed, jnp.arange(size))
        errors = lax.dynamic_update_slice_in_dim(errors, new, start, axis=0)
        return errors, (codes, scale.astype(jnp.uint8))

    each = (
        jnp.arange(0, len(weight), size),
        None if tensor_scales is None else tensor_scales[blocks],
    )
    _, (codes, scale) = lax.scan(round_block, jnp.zeros_like(exact), each)
    return codes.reshape(weight.shape)[jnp.argsort(channels)], scale[jnp.argsort(blocks)]


def _strongest_first(gram: Array, size: int) -> tuple[Array, Array]:
    """An order of the blocks, and of the channels. Early ones have the most others to help them."""
    strengths = jnp.diagonal(gram).reshape(-1, size)
    blocks = jnp.argsort(-strengths.max(1))
    return blocks, (blocks[:, None] * size + jnp.argsort(-strengths[blocks])).reshape(-1)


def _shares(gram: Array, tokens: Array) -> Array:
    """R[j, k] / R[k, k]."""
    live = jnp.where(jnp.diagonal(gram) > 0, jnp.diagonal(gram), jnp.nan)
    gram /= jnp.nanmean(jnp.minimum(live, _OUTLIER * jnp.nanmedian(live)))
    diagonal = jnp.diagonal(gram)
    trusted = _beyond_chance(gram, tokens)
    damped = trusted * gram + jnp.diag((1 - trusted) * diagonal + _DAMPING)
    upper = jnp.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    return upper / jnp.diagonal(upper)[None]


def _beyond_chance(gram: Array, tokens: Array) -> Array:
    """The part of the squared correlations that chance, which gives 1 / tokens, does not explain.

    So from too few tokens, the result tends to plain rounding.
    """
    is_live = jnp.diagonal(gram) > 0
    units, live = (
        jnp.where(is_live, lax.rsqrt(jnp.diagonal(gram)), 0),
        is_live.sum(dtype=gram.dtype),
    )
    squares = jnp.square(gram * units[None] * units[:, None]).sum() - live
    return jnp.where(squares > 0, jnp.maximum(1 - live * (live - 1) / tokens / squares, 0), 0)


def _shifted(values: Array, shift: Array) -> Array:
    """Where inputs were all zero or overflowed there is no shift, and that is plain rounding."""
    return jnp.where(jnp.isfinite(values + shift), values + shift, values)
