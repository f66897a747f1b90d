"""An array times a stored operand on the CPU, of which only a chunk at a time is unpacked."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_mxquant._backends.xla.dot import matvec
from jax_mxquant._backends.xla.dot.window import CHUNK, Window, put, zeros
from jax_mxquant._backends.xla.fusion import boundary
from jax_mxquant._spec.products import Axes

_NARROWEST = 256  # A chunk keeps this many columns, since x is read again for each chunk.
_FEW_TOKENS = 64


class Product(NamedTuple):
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
        one_token = x.size == window.shape[summed]
        # With one token, a window is cut only until it is a matrix that `matvec` can do at once.
        matrix = window
        for axis in range(len(window.shape) - 2):
            matrix = matrix.narrow(axis, 0, 1)
        tokens = math.prod(x.shape[axis] for axis in self.x_axes.kept)
        if not (tokens == 1 and matvec.takes(matrix, summed)):
            return self.in_chunks(x, window, dtype)
        if not one_token or matrix.size < window.size or window.size > matvec.LARGEST:
            return self._split(x, window, dtype, min(matrix.size, matvec.LARGEST), self.__call__)
        quick = matvec.matvec(window, summed, x.reshape(-1)).reshape(self.shape(x, window))
        return lax.cond(
            jnp.isfinite(quick).all(),
            lambda: (quick * self.gain).astype(dtype),
            lambda: self.in_chunks(x, window, dtype),
        )

    def in_chunks(self, x: Array, window: Window, dtype: Any) -> Array:
        return self._split(x, window, dtype, CHUNK, self.in_chunks)

    def multiply(self, x: Array, values: Array) -> Array:
        left, right = self.x_axes, self.axes
        tokens = math.prod(x.shape[axis] for axis in left.kept)
        if tokens > _FEW_TOKENS or right.summed[-1] != values.ndim - 1:
            dimensions = (left.summed, right.summed), (left.batch, right.batch)
            return lax.dot_general(x, values, dimensions, self.precision) * self.gain
        # XLA's library copies its second operand, and for few tokens that is most of the work.
        dimensions = (right.summed, left.summed), (right.batch, left.batch)
        swapped = boundary(lax.dot_general(values, x, dimensions, self.precision))
        first, second = len(left.batch), len(left.batch) + len(right.kept)
        order = [*range(first), *range(second, swapped.ndim), *range(first, second)]
        return swapped.transpose(order) * self.gain

    def _split(self, x: Array, window: Window, dtype: Any, most: int, recurse: Any) -> Array:
        """Cuts one axis of a window above `most` elements, and hands the chunks to `recurse`."""
        axis, longest = self._axis_to_cut(window, most)
        if axis is None:
            return self.multiply(x, window.values()).astype(dtype)
        partners = dict(
            zip(
                self.axes.batch + self.axes.summed,
                self.x_axes.batch + self.x_axes.summed,
                strict=True,
            )
        )
        is_summed = axis in self.axes.summed

        def visit(chunk: Window, start: Any, result: Array) -> Array:
            part = x
            if axis in partners:
                part = lax.dynamic_slice_in_dim(x, start, chunk.shape[axis], partners[axis])
            if is_summed:
                return result + recurse(part, chunk, jnp.float32)
            places = [*self.axes.batch, *[None] * len(self.x_axes.kept), *self.axes.kept]
            return put(result, recurse(part, chunk, dtype), {places.index(axis): start})

        empty = zeros(self.shape(x, window), jnp.float32 if is_summed else dtype, varying_as=x)
        return window.in_chunks(axis, longest, visit, empty, overlap=not is_summed).astype(dtype)

    def _axis_to_cut(self, window: Window, most: int) -> tuple[int | None, int]:
        """The axis, and the longest chunk along it. A summed axis is the last resort."""
        if window.size <= most:
            return None, 0
        columns = math.prod(window.shape[axis] for axis in self.axes.kept)
        for axis in (*self.axes.batch, *self.axes.kept, *sorted(self.axes.summed)):
            length = window.shape[axis]
            longest = max(length * most // window.size, window.granule(axis))
            if axis in self.axes.kept:
                longest = max(longest, length * _NARROWEST // columns)
            if longest < length:
                return axis, longest
        return None, 0
