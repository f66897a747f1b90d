"""`concatenate` and `stack`."""

from collections.abc import Sequence

from jax_mxquant._arrays import arguments, array, shaping
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.mapping import Parts


def concatenate(arrays: Sequence[MXArray], axis: int = 0) -> MXArray:
    """`jax.numpy.concatenate` of `MXArray`s that have one format, dtype and kind of block.

    Along a blocked axis, all but the last must end with a whole block.
    """
    operands = _parts(arrays)
    return array.of(shaping.concatenate(operands, _as_axis(axis, operands[0].stored.data.ndim)))


def stack(arrays: Sequence[MXArray], axis: int = 0) -> MXArray:
    """`jax.numpy.stack` of `MXArray`s that have one shape, format, dtype and kind of block."""
    operands = _parts(arrays)
    return array.of(shaping.stack(operands, _as_axis(axis, operands[0].stored.data.ndim + 1)))


_as_axis = arguments.remembered(arguments.as_axis)


def _parts(arrays: Sequence[MXArray]) -> list[Parts]:
    given = list(arrays)
    operands = [array.parts(q) for q in given if isinstance(q, MXArray)]
    if not given or len(operands) < len(given):
        got = [type(q).__name__ for q in given]
        raise (TypeError if given else ValueError)(
            f"arrays must be one or more MXArrays; got {got}"
        )
    return operands
