"""`concatenate` and `stack`."""

from collections.abc import Sequence

from jax_mxquant._arrays import arguments, array, shaping
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.mapping import Parts


def concatenate(arrays: Sequence[MXArray], axis: int = 0) -> MXArray:
    """`jax.numpy.concatenate` of `MXArray`s that have one format, dtype and kind of block.

    Along a blocked axis, all but the last must end with a whole block.
    """
    operands = _alike(arrays)
    axis = arguments.as_axis(axis, len(operands[0].shape))
    return array.of(shaping.concatenate(operands, axis))


def stack(arrays: Sequence[MXArray], axis: int = 0) -> MXArray:
    """`jax.numpy.stack` of `MXArray`s that have one shape, format, dtype and kind of block."""
    operands = _alike(arrays)
    return array.of(shaping.stack(operands, arguments.as_axis(axis, len(operands[0].shape) + 1)))


def _alike(arrays: Sequence[MXArray]) -> list[Parts]:
    given = list(arrays)
    if not given or not all(isinstance(q, MXArray) for q in given):
        got = [type(q).__name__ for q in given]
        raise (TypeError if given else ValueError)(
            f"arrays must be one or more MXArrays; got {got}"
        )
    for q in given:
        if q.tree_flatten()[1][:3] != given[0].tree_flatten()[1][:3]:
            raise ValueError(
                f"arrays must have one format, dtype and kind of block; got {given[0]} and {q}"
            )
    return list(map(array.contents, given))
