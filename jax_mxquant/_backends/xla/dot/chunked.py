"""An array times a stored operand on the CPU, of which only a chunk at a time is unpacked."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant._backends.xla.dot import matvec
from jax_mxquant._backends.xla.dot.window import CHUNK, Window, blank, filled, put
from jax_mxquant._backends.xla.fusion import boundary
from jax_mxquant._numerics import axes
from jax_mxquant._spec.products import Axes

_NARROWEST = 256  # A chunk keeps this many columns, since x is read again for each chunk.
_FEW_TOKENS = 64


def exchanged(result: Array, batch: int, kept: int) -> Array:
    """A product's result as the operands' other order gives it. The first has `kept` axes in it."""
    return result.transpose(
        [*range(batch), *range(batch + kept, result.ndim), *range(batch, batch + kept)]
    )


class ChunkedProduct(NamedTuple):
    """Its result has the batch axes, then the kept axes of x, then those of the window."""

    x_axes: Axes
    axes: Axes
    precision: Any
    gain: int = 1

    def shape(self, x: Array, window: Window) -> tuple[int, ...]:
        own = (x.shape[axis] for axis in self.x_axes.batch + self.x_axes.kept)
        return *own, *(window.shape[axis] for axis in self.axes.kept)

    def __call__(self, x: Array, window: Window, dtype: Any = jnp.float32) -> Array:
        """x is float32."""
        summed = self.axes.summed[-1] - len(window.shape)
        # With one token, a window is cut only until it is a matrix that `matvec` can do at once.
        matrix = window
        for axis in range(len(window.shape) - 2):
            matrix = matrix.narrow(axis, 0, 1)
        if self._tokens(x) != 1 or not matvec.takes(matrix, summed):
            return self.in_chunks(x, window, dtype)
        if window.size > (most := min(matrix.size, matvec.largest(window))):
            return self._split(x, window, dtype, most, self.__call__)
        quick = matvec.matvec(window, summed, x.reshape(-1)).reshape(self.shape(x, window))
        return lax.cond(
            jnp.isfinite(quick).all(),
            lambda: (quick * self.gain).astype(dtype),
            lambda: self.in_chunks(x, window, dtype),
        )

    def in_chunks(self, x: Array, window: Window, dtype: Any) -> Array:
        # With many tokens, a wider product gains more than the cache does.
        most = CHUNK if self._tokens(x) <= _FEW_TOKENS else 2 * CHUNK
        return self._split(x, window, dtype, most, self.in_chunks)

    def multiply(self, x: Array, values: Array) -> Array:
        left, right = self.x_axes, self.axes
        if self._tokens(x) > _FEW_TOKENS or right.summed[-1] != values.ndim - 1:
            dimensions = (left.summed, right.summed), (left.batch, right.batch)
            return lax.dot_general(x, values, dimensions, self.precision) * self.gain
        # XLA's library copies its second operand, and for few tokens that is most of the work. So
        # the tokens go there, where they are fastest in powers of two.
        axis = max(left.kept, key=x.shape.__getitem__)
        count = x.shape[axis]
        x = axes.pad_to_multiple(x, max(1 << (count - 1).bit_length(), 4 * (count > 1)), axis)
        dimensions = (right.summed, left.summed), (right.batch, left.batch)
        swapped = boundary(lax.dot_general(values, x, dimensions, self.precision))
        result = exchanged(swapped, len(left.batch), len(right.kept))
        return axes.first(result, count, len(left.batch) + left.kept.index(axis)) * self.gain

    def _tokens(self, x: Array) -> int:
        return math.prod(x.shape[axis] for axis in self.x_axes.kept)

    def _split(self, x: Array, window: Window, dtype: Any, most: int, recurse: Any) -> Array:
        """Cuts one axis of a window above `most` elements, and hands the chunks to `recurse`."""
        axis, longest = self._axis_to_cut(x, window, most)
        if axis is None:
            return self.multiply(x, window.values()).astype(dtype)
        own, theirs = (each.batch + each.summed for each in (self.axes, self.x_axes))
        is_summed = axis in self.axes.summed

        def visit(chunk: Window, start: Any, result: Array) -> Array:
            part = x
            if axis in own:
                part = lax.dynamic_slice_in_dim(
                    x, start, chunk.shape[axis], theirs[own.index(axis)]
                )
            if is_summed:
                return result + recurse(part, chunk, jnp.float32)
            places = [*self.axes.batch, *[None] * len(self.x_axes.kept), *self.axes.kept]
            return put(result, recurse(part, chunk, dtype), {places.index(axis): start})

        result_dtype = jnp.float32 if is_summed else dtype
        result = blank(self.shape(x, window), result_dtype, x)
        overlap = not is_summed and self._tokens(x) <= _FEW_TOKENS
        result = window.in_chunks(axis, longest, visit, result, overlap=overlap)
        return filled(result, result_dtype).astype(dtype)

    def _axis_to_cut(self, x: Array, window: Window, most: int) -> tuple[int | None, int]:
        """The axis, and the longest chunk along it.

        For few tokens it is the first in memory. For many, a summed axis is the last resort, since
        each of its chunks adds to the whole result.
        """
        if window.size <= most:
            return None, 0
        columns = math.prod(window.shape[axis] for axis in self.axes.kept)
        few_tokens = self._tokens(x) <= _FEW_TOKENS
        order = (*self.axes.batch, *self.axes.kept, *sorted(self.axes.summed))
        for axis in sorted(order) if few_tokens else order:
            length = window.shape[axis]
            longest = max(length * most // window.size, window.granule(axis))
            if axis in self.axes.kept and not few_tokens:
                longest = max(longest, length * _NARROWEST // columns)
            if longest < length:
                return axis, longest
        return None, 0
