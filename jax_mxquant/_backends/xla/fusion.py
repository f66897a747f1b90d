"""Control over the loops that XLA's CPU backend makes."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant import _compat
from jax_mxquant._compat import Target
from jax_mxquant._numerics import axes
from jax_mxquant._spec.schemes import Blocks

_FEWEST = 1024  # For fewer elements, starting one more loop costs more than it can save.
WORTH_A_BRANCH = 2**17  # elements


def boundary(x: Array) -> Array:
    """x, which on the CPU is written to memory: one loop ends here, and the next begins."""
    if not jax.export.is_symbolic_dim(x.size) and x.size < _FEWEST:
        return x
    return lax.platform_dependent(x, cpu=_compat.fusion_barrier, default=lambda x: x)


def is_worth_a_branch(target: Target, size: int) -> bool:
    """Whether to look at all scales first, and take a shorter way if they allow it.

    Elsewhere the look would wait for the host, or for other devices.
    """
    is_alone = target.platforms == ("cpu",) and target.devices == 1
    return is_alone and not jax.export.is_symbolic_dim(size) and size >= WORTH_A_BRANCH


def block_by_block(compute: Callable[..., Array], operands: list[Array], blocks: Blocks) -> Array:
    """Makes whole blocks along the last axis the inner loop, which then has one scale."""
    if -1 not in blocks.axes or operands[0].shape[-1] % blocks.size != 0 or not operands[0].size:
        return compute(*operands)
    result = compute(*(axes.split(each, -1, blocks.size) for each in operands))
    return axes.merge(boundary(result), -1)


def pair_run(blocks: Blocks) -> int:
    """The shortest run along the last axis that holds whole blocks and whole pairs."""
    return math.lcm(2, blocks.granule(-1))


def not_before(earlier: Array, scale: Array) -> Array:
    """The same scale bytes, for which XLA has to wait until `earlier` is computed.

    Left to itself, it decodes every layer's weight at the start, and holds them all.
    """
    first = lax.bitcast_convert_type(earlier[(0,) * earlier.ndim].astype(jnp.float32), jnp.uint32)
    return scale | (first | 1 == 0).astype(scale.dtype)
