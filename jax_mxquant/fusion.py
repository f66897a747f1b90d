"""Control over the loops that XLA's CPU backend makes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_FEWEST = 1024  # For fewer elements, starting one more loop costs more than it can save.


def boundary(x: Array) -> Array:
    """x, which on the CPU is written to memory: one loop ends here, and the next begins."""
    if not jax.export.is_symbolic_dim(x.size) and x.size < _FEWEST:
        return x
    barrier = lax.optimization_barrier if jax.__version_info__ >= (0, 11) else _idle_loop
    return lax.platform_dependent(x, cpu=barrier, default=lambda x: x)


def _idle_loop(x: Array) -> Array:
    """Older XLA fuses across a barrier, but not across a loop, even one that never runs."""
    never = lax.optimization_barrier(jnp.array(False))
    _, x = lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), (never, x))
    return x
