"""Rows in groups that lie one after the other, as a ragged product has them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Bounds(NamedTuple):
    """The first row of each group, and the one after its last."""

    starts: Array
    ends: Array

    @classmethod
    def of(cls, sizes: Array, rows: int) -> "Bounds":
        """A negative size counts as 0, and groups stop at the last row."""
        edges = jnp.pad(jnp.cumsum(jnp.clip(sizes, 0, rows), dtype=jnp.int32), (1, 0))
        return cls(edges[:-1], edges[1:]).within(0, rows)

    def within(self, first: Array | int, rows: int) -> "Bounds":
        """The same groups, as far as they reach into `rows` rows from `first` on."""
        return Bounds(*(jnp.clip(each - first, 0, rows) for each in self))


def aligned_sizes(sizes: Array, rows: int, granule: int) -> Array:
    starts, ends = Bounds.of(sizes, rows)
    return (ends - starts + granule - 1) // granule * granule


def align(x: Array, sizes: Array, granule: int) -> Array:
    """Fills up each group with zeros to `aligned_sizes`. Rows past the last group become zeros."""
    rows = x.shape[0]
    if rows == 0:
        return x
    most = (rows + sizes.shape[0] * (granule - 1)) // granule * granule
    old, new = Bounds.of(sizes, rows), Bounds.of(aligned_sizes(sizes, rows, granule), most)
    places = jnp.arange(most, dtype=jnp.int32)
    group = jnp.searchsorted(new.ends[:-1], places, side="right", method="compare_all")
    source = old.starts[group] + places - new.starts[group]
    source = jnp.where(source < old.ends[group], source, rows)
    return jnp.take(x, source, axis=0, mode="fill", fill_value=0)
