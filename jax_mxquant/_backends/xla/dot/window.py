"""A part of an operand that is read only when its values are needed."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._backends.xla import fusion
from jax_mxquant._backends.xla.dequantize import decoded
from jax_mxquant._backends.xla.quantize import rounded
from jax_mxquant._numerics import codec, floats, scales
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
        return self.encoding.granule(axis)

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
        if _is_narrow(leaf):
            # Tied to the starts, its bits cannot be computed ahead of a loop, which would copy it.
            leaf, starts = lax.optimization_barrier((leaf, starts))
        bits = lax.dynamic_slice(_as_bits(leaf), starts, sizes, allow_negative_indices=False)
        return lax.bitcast_convert_type(bits, leaf.dtype)

    def values(self) -> Array:
        """In float32."""
        part = self.read()
        if self.encoding is None:
            return (rounded(self.scheme, part) if self.scheme else part).astype(jnp.float32)
        format, blocks, dtype, *_ = self.encoding
        encoding = Encoding.of(format, blocks, dtype, self.shape)

        def exact(codes: Array, factors: Array) -> Array:
            return floats.as_float(floats.float32_bits(codec.decode(format, dtype, codes, factors)))

        def quick(codes: Array, factors: Array) -> Array:
            lifted = codec.decode_lifted(format, dtype, codes.astype(jnp.uint16), 0, factors)
            return lifted / codec.lift(format, dtype)

        if self.size < fusion.WORTH_A_BRANCH:
            return decoded(exact, encoding, part)
        factors = scales.of(format).factors(part.scale, part.tensor_scale).astype(jnp.int32)
        # Each branch reads for itself, or the part would be copied.
        return lax.cond(
            jnp.isfinite(codec.largest_lifted(format, dtype, factors)).all(),
            lambda: decoded(quick, encoding, self.read()),
            lambda: decoded(exact, encoding, self.read()),
        )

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


def _as_bits(x: Array) -> Array:
    """XLA would widen all of a narrow float array to read or write a part of it."""
    return lax.bitcast_convert_type(x, floats.unsigned(x.dtype)) if _is_narrow(x) else x


def _is_narrow(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype != jnp.float32


def blank(shape: Any, dtype: Any, like: Array) -> Array:
    """Zeros to `put` values of `dtype` into, which inside `shard_map` vary as `like` does."""
    return _as_bits(jnp.zeros_like(like, dtype, shape))


def put(whole: Array, part: Array, starts: dict[int, Any]) -> Array:
    """Writes `part` into a `blank`, at the given start along some axes."""
    indices = [jnp.int32(starts.get(axis, 0)) for axis in range(whole.ndim)]
    return lax.dynamic_update_slice(whole, _as_bits(part), indices)


def filled(whole: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type(whole, dtype)
