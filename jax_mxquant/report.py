"""What quantizing costs an array."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant import arguments, codec, layout, primitives, sharding
from jax_mxquant.arguments import Axis, Input
from jax_mxquant.formats import NAN_SCALE, FormatLike
from jax_mxquant.scheme import Scheme
from jax_mxquant.task import Form, Task

_DB_PER_DOUBLING = 20 * math.log10(2)
# Elements are summed as integers, in runs, since only integer reductions vectorize on the CPU.
_RUN = 256
_FRACTION_BITS = 20  # of a square below 4, so that a run's sum fits in int32


class ErrorReport(NamedTuple):
    """Four float32 scalars.

    Attributes:
      sqnr_db: signal power over error power, in decibels. With no error it is infinite.
      max_error: the largest absolute error.
      clipped: the fraction of elements beyond the largest value under their scale.
      flushed: the fraction of elements that were not zero, and now are.
    """

    sqnr_db: Array
    max_error: Array
    clipped: Array
    flushed: Array

    def __repr__(self) -> str:
        def show(value: Any, spec: str) -> str:
            if isinstance(value, jax.core.Tracer) or not isinstance(
                value, Array | np.ndarray | np.generic
            ):
                return repr(value)
            return np.array2string(np.asarray(value), formatter={"all": spec.format})

        return (
            f"ErrorReport(sqnr_db={show(self.sqnr_db, '{:.2f}')}, "
            f"max_error={show(self.max_error, '{:.4g}')}, "
            f"clipped={show(self.clipped, '{:.3%}')}, flushed={show(self.flushed, '{:.3%}')})"
        )


jax.export.register_namedtuple_serialization(ErrorReport, serialized_name="jax_mxquant.ErrorReport")


def error_report(
    x: Input,
    format: FormatLike,
    *,
    axis: Axis = -1,
    block_size: int = 32,
    scale_rule: str = "floor",
    round_mode: str | None = "rint",
    key: Array | None = None,
    backend: str | None = None,
) -> ErrorReport:
    """Compares x with what `fake_quantize` makes of it, under the same options.

    If x holds a NaN or an infinity, `sqnr_db` and `max_error` are NaN. There is no gradient.
    """
    x = arguments.as_input(x)
    options = format, axis, block_size, scale_rule, round_mode, backend
    task, backend = arguments.as_task(Form.STORED, x.ndim, *options)
    arguments.check_key(key, task.scheme.round_mode)
    return _report(task, backend, x, key)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _report(task: Task, backend: str | None, x: Array, key: Array | None) -> ErrorReport:
    x = lax.stop_gradient(x)
    _, scale = primitives.quantize(task, x, key, backend)
    [restored] = primitives.quantize(task._replace(form=Form.FAKE), x, key, backend)
    results = ErrorReport._make([sharding.result_type(jax.typeof(x), (), jnp.float32)] * 4)
    return sharding.automatically(partial(_compare, task.scheme), results, x, restored, scale)


def _compare(scheme: Scheme, x: Array, restored: Array, scale: Array) -> ErrorReport:
    before, after = codec.float32_bits(x), codec.float32_bits(restored)

    def over(bits: Array, scale: Array) -> Array:
        return codec.divide(bits, scale, scheme.format).view(jnp.float32)

    scales = layout.repeat(scale, scheme.blocks, x.shape).astype(jnp.int32)
    clipped = (over(before, scales) > scheme.format.largest) & (scales != NAN_SCALE)
    flushed = (before & codec.MAGNITUDE != 0) & (after & codec.MAGNITUDE == 0)
    top = scale.max(initial=0).astype(jnp.int32)
    # Lifted as high as is safe, errors stay clear of the subnormals, which the CPU would flush.
    lift = jnp.clip(top - 100, 0, codec.BIAS)
    signal = over(before, lift)
    error = jnp.abs(signal - over(after, lift))
    runs = layout.in_runs(_summarize, [signal, error, clipped, flushed], -1, _RUN)
    signal_peaks, error_peaks, signal_sums, error_sums, *counts = runs

    largest = error_peaks.max(initial=0)
    sqnr_db = _decibels(signal_peaks, signal_sums) - _decibels(error_peaks, error_sums)
    max_error = codec.multiply(largest.view(jnp.float32), lift, np.dtype(np.float32))
    size = jnp.maximum(jnp.asarray(x.size, jnp.float32), 1)
    return ErrorReport(
        jnp.where(top == NAN_SCALE, jnp.nan, jnp.where(largest == 0, jnp.inf, sqnr_db)),
        jnp.where(top == NAN_SCALE, jnp.nan, max_error.view(jnp.float32)),
        *(count.sum(dtype=jnp.float32) / size for count in counts),
    )


def _summarize(signal: Array, error: Array, clipped: Array, flushed: Array) -> list[Array]:
    """For each run: the bits of two peaks, two sums of squares relative to them, and two counts."""
    peaks = _reduce(lax.max, [signal.view(jnp.int32), error.view(jnp.int32)])
    squares = []
    for values, peak in zip((signal, error), peaks, strict=True):
        # Squares span twice the range of float32, so the run's peak is first brought into [1, 2).
        shift = (_exponent(peak)[..., None] - codec.BIAS) << codec.MANTISSA_BITS
        relative = (jnp.maximum(values.view(jnp.int32), shift) - shift).view(jnp.float32)
        squares.append(jnp.square(relative) * 2**_FRACTION_BITS + 0.5)
    terms = [term.astype(jnp.int32) for term in (*squares, clipped, flushed)]
    return [*peaks, *_reduce(lax.add, terms)]


def _reduce(operation: Callable[[Array, Array], Array], terms: list[Array]) -> list[Array]:
    """Reduces the last axis of all terms in one loop, which stores none of them."""
    zeros, axis = [np.int32(0)] * len(terms), terms[0].ndim - 1
    return lax.reduce(terms, zeros, lambda left, right: list(map(operation, left, right)), [axis])


def _exponent(bits: Array) -> Array:
    return bits >> codec.MANTISSA_BITS


def _decibels(peaks: Array, sums: Array) -> Array:
    """The total power of the runs, but for a constant."""
    top = _exponent(peaks.max(initial=0))
    total = jnp.ldexp(sums.astype(jnp.float32), 2 * (_exponent(peaks) - top)).sum()
    return 10 * jnp.log10(total) + top.astype(jnp.float32) * _DB_PER_DOUBLING
