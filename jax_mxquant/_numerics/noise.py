"""Random numbers for stochastic rounding: a hash of the key and each element's position.

Having no state, it gives the same numbers on any backend and under any sharding, and it fuses
into the loop that rounds. `jax.random.bits` would cost many times the rounding itself.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._numerics.floats import MANTISSA_BITS, as_float, constant
from jax_mxquant._spec.schemes import Shape


def _mix(word: Array) -> Array:
    """MurmurHash3's finalizer, less the last step, which leaves the top bits as they are."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    return (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)


def seed(key: Array) -> Array:
    """Two uint32 that each depend on all of the key: the start and odd stride of a counter."""
    state = jnp.array([0x9E3779B9, 0x7F4A7C15], jnp.uint32)
    for word in jax.random.key_data(key):
        state = _mix(_mix(state + word))
    return (state ^ (state >> 16)) | jnp.array([0, 1], jnp.uint32)


def counters(seeds: Array, shape: Shape) -> tuple[Array, Array]:
    """The counter and its stride at each place of `shape`, in row-major order.

    Leading axes of `seeds` come from vmap, and each of their entries counts on its own.
    """
    mapped = range(seeds.ndim - 1)
    position = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(mapped), len(shape)):
        length = jnp.asarray(shape[axis], jnp.uint32)
        position = position * length + lax.broadcasted_iota(jnp.uint32, shape, axis)
    start, stride = (lax.broadcast_in_dim(seeds[..., i], shape, mapped) for i in range(2))
    return start + position * stride, stride


def uniform(counter: Array) -> Array:
    """A float32 strictly between 0 and 1 for each counter."""
    # The top 23 bits become the mantissa of a number from 1 to 2. The difference is exact.
    mantissa = (_mix(counter) >> 32 - MANTISSA_BITS).astype(jnp.int32)
    return as_float(mantissa + constant(1.0)) - (1 - 2.0**-24)
