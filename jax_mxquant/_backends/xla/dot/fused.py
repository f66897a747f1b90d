"""One token times a stored weight, on an accelerator.

XLA stores the operands of a product, but it fuses the decoding into a sum.
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant._numerics import axes
from jax_mxquant._spec.products import Dot, ordered, replaced
from jax_mxquant._spec.schemes import Shape

_ROWS = 128  # XLA fuses nothing into a longer sum down the columns.


def is_one_token(request: Dot, side: int, shape: Shape) -> bool:
    return all(shape[axis] == 1 for axis in request.axes[side].kept)


def multiply(request: Dot, side: int, x: Array, weight: Array) -> Array:
    """The weight is on that side."""
    own, theirs = request.axes[1 - side], request.axes[side]
    paired = ordered(own.batch + own.summed, by=theirs.batch + theirs.summed)
    lengths = [1 if axis in theirs.kept else n for axis, n in enumerate(weight.shape)]
    spread = x.transpose([*own.kept, *paired]).reshape(lengths)
    terms, last = spread.astype(jnp.float32) * weight.astype(jnp.float32), max(theirs.summed)
    if last < weight.ndim - 1:
        runs = axes.split(axes.pad_to_multiple(terms, _ROWS, last), last, _ROWS)
        terms = lax.optimization_barrier(runs.sum(last + 1))
    sums = terms.sum(theirs.summed, keepdims=True)
    shape = request.by_result_axis(*replaced((x.shape, x.shape), side, weight.shape))
    result = sums.transpose(theirs.batch + theirs.kept + theirs.summed).reshape(shape)
    return (result * request.gain).astype(request.dtype)
