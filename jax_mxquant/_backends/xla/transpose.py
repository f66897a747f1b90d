"""Transposes packed FP4."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant._backends.xla.fusion import boundary
from jax_mxquant._numerics import axes, packing


def transpose_packed(data: Array, columns: int) -> Array:
    """Swaps the last two axes of packed elements, without unpacking them to a byte each."""
    row_pairs = axes.split(axes.pad_to_multiple(data, 2, -2), -2, 2)
    upper, lower = (row_pairs[..., None, :, row, :] for row in range(2))
    shifts = np.array([0, 4], np.uint8).reshape(*[1] * (data.ndim - 2), 2, 1, 1)
    by_parity = packing.pack(upper >> shifts & 15, lower >> shifts & 15)
    # On its own, the transposition runs in XLA's blocked routine.
    transposed = jnp.moveaxis(boundary(by_parity), -1, -3)
    return axes.first(axes.merge(transposed, -2), columns, -2)
