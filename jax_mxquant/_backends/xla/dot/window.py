"""A part of an operand that is read only when its values are needed."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._backends.xla.dequantize import values
from jax_mxquant._backends.xla.quantize import rounded
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.schemes import Scheme, Shape

# Elements that are decoded at a time. As float32 they stay in the cache until they are multiplied.
CHUNK = 2**21


@dataclasses.dataclass(frozen=True)
class Window:
    operand: Any  # all of it: an array, or a `Stored`
    encoding: Encoding | None
    shape: Shape
    starts: tuple[Any, ...]
    scheme: Scheme | None = None  # how an array is still to be rounded

    @classmethod
    def over(
        cls, operand: Any, encoding: Encoding | None, scheme: Scheme | None = None
    ) -> "Window":
        shape = encoding.shape(operand.data) if encoding else operand.shape
        return cls(operand, encoding, shape, (0,) * len(shape), scheme)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def granule(self, axis: int) -> int:
        """Windows must start at multiples of this."""
        axis = axis % len(self.shape) - len(self.shape)
        if self.encoding is None:
            return self.scheme.blocks.granule(axis) if self.scheme else 1
        packed = axis == -1 and self.encoding.format.packed
        return math.lcm(self.encoding.blocks.granule(axis), 1 + packed)

    def narrow(self, axis: int, start: Any, length: int) -> "Window":
        shape, starts = list(self.shape), list(self.starts)
        shape[axis], starts[axis] = length, starts[axis] + start
        return dataclasses.replace(self, shape=tuple(shape), starts=tuple(starts))

    def read(self) -> Any:
        """The operand's own kind of object, for this part."""
        ones = [1] * len(self.shape)
        if self.encoding is None:
            return self._slice(self.operand, ones)
        per_byte = [*ones[1:], 1 + self.encoding.format.packed]
        per_scale = [self.encoding.blocks.granule(axis) for axis in range(-len(ones), 0)]
        data, scale, lines = self.operand
        return Stored(
            self._slice(data, per_byte),
            self._slice(scale, per_scale),
            None if lines is None else self._slice(lines, ones),
        )

    def _slice(self, leaf: Array, elements_each: list[int]) -> Array:
        starts, sizes = [], []
        for start, length, each, whole in zip(
            self.starts, self.shape, elements_each, leaf.shape, strict=True
        ):
            sizes.append(min(-(-length // each), whole))
            starts.append(jnp.int32(0 if sizes[-1] == whole else start // each))
        return lax.dynamic_slice(leaf, starts, sizes, allow_negative_indices=False)

    def values(self) -> Array:
        """In float32."""
        part = self.read()
        if self.encoding is None:
            return (rounded(self.scheme, part) if self.scheme else part).astype(jnp.float32)
        format, blocks, dtype, *_ = self.encoding
        return values(Encoding.of(format, blocks, dtype, self.shape), part, dtype, widened=True)

    def in_chunks(
        self, axis: int, longest: int, visit: Callable[..., Any], state: Any, *, overlap: bool
    ) -> Any:
        """Threads `state` through `visit(chunk, start, state)`, for chunks along an axis.

        With `overlap`, the last chunk may cover part of the one before, and needs no code of its
        own.
        """
        length, granule = self.shape[axis], self.granule(axis)
        # Whole vectors are faster, where they fit.
        unit = next(u for u in (math.lcm(granule, 32), granule) if u <= max(longest, granule))
        count = -(-length // max(longest // unit * unit, unit))
        step = min(-(-length // (count * unit)) * unit, length)
        if step == length:
            return visit(self, 0, state)
        overlap = overlap and length % granule == 0
        count = -(-length // step) if overlap else length // step

        def visit_whole(index: Array, state: Any) -> Any:
            start = jnp.minimum(index * step, length - step)
            return visit(self.narrow(axis, start, step), start, state)

        state = lax.fori_loop(np.int32(0), np.int32(count), visit_whole, state)
        done = count * step
        return (
            visit(self.narrow(axis, done, length - done), done, state) if done < length else state
        )


def put(whole: Array, part: Array, starts: dict[int, Any]) -> Array:
    """Writes `part` into `whole`, at the given start along some axes."""
    indices = [jnp.int32(starts.get(axis, 0)) for axis in range(whole.ndim)]
    return lax.dynamic_update_slice(whole, part.astype(whole.dtype), indices)


def zeros(shape: Any, dtype: Any, *, varying_as: Any) -> Array:
    """The start of a loop's result, which inside `shard_map` must vary as its operands do."""
    return jnp.zeros_like(jax.tree.leaves(varying_as)[0], dtype, shape)
