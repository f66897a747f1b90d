"""Products in pure JAX."""

from jax_mxquant._backends.xla.dot.meshes import dot, rounds_as_it_reads

__all__ = ["dot", "rounds_as_it_reads"]
