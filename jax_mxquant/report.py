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
# Magnitudes are lifted by this many binades, since the CPU would flush the subnormal ones.
_LIFT = 32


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
    scales = layout.repeat(scale, scheme.blocks, x.shape).astype(jnp.int32)
    over_scale = codec.divide(before, scales, scheme.format).view(jnp.float32)
    clipped = (over_scale > scheme.format.largest) & (scales != NAN_SCALE)
    before, after = before & codec.MAGNITUDE, after & codec.MAGNITUDE
    flushed = (before != 0) & (after == 0)

    terms = [_lifted(before), _lifted_distance(before, after), clipped, flushed]
    signal_peaks, error_peaks, signal_sums, error_sums, *counts = layout.in_runs(
        _summarize, terms, -1, _RUN
    )
    largest, has_nan = error_peaks.max(initial=0), scale.max(initial=0) == NAN_SCALE
    sqnr_db = _decibels(signal_peaks, signal_sums) - _decibels(error_peaks, error_sums)
    size = jnp.maximum(jnp.asarray(x.size, jnp.float32), 1)
    return ErrorReport(
        jnp.where(has_nan, jnp.nan, jnp.where(largest == 0, jnp.inf, sqnr_db)),
        jnp.where(has_nan, jnp.nan, _lowered(largest)),
        *(count.sum(dtype=jnp.float32) / size for count in counts),
    )


def _lifted(magnitude: Array) -> Array:
    """The bits of a number times 2^_LIFT, with the sign's place as a ninth bit of exponent."""
    # Read as an integer, a subnormal counts units of 2^-149.
    subnormal = (magnitude.astype(jnp.float32) * 2.0 ** (_LIFT - 149)).view(jnp.uint32)
    normal = magnitude.astype(jnp.uint32) + _LIFT * codec.BINADE
    return jnp.where(magnitude < codec.BINADE, subnormal, normal)


def _lowered(lifted: Array) -> Array:
    """Undoes `_lifted`."""
    subnormal = (lifted.view(jnp.float32) * 2.0 ** (149 - _LIFT)).astype(jnp.uint32)
    normal = lifted - _LIFT * codec.BINADE
    return jnp.where(_exponent(lifted) > _LIFT, normal, subnormal).view(jnp.float32)


def _lifted_distance(one: Array, other: Array) -> Array:
    """`_lifted` of the distance between two magnitudes.

    Below 1 they are lifted before they are subtracted, so that no subnormal arises. From 1 up a
    distance is 0 or at least 2^-24, and it is lifted afterwards, so that nothing overflows.
    """

    def distance(one: Array, other: Array) -> Array:
        return jnp.abs(one.view(jnp.float32) - other.view(jnp.float32))

    small = distance(_lifted(one), _lifted(other)).view(jnp.uint32)
    large = _lifted(distance(one, other).view(jnp.int32))
    return jnp.where(_exponent(jnp.maximum(one, other)) < codec.BIAS, small, large)


def _summarize(signal: Array, error: Array, clipped: Array, flushed: Array) -> list[Array]:
    """For each run: two lifted peaks, two sums of squares relative to them, and two counts."""
    peaks = _reduce(lax.max, [signal, error])
    squares = []
    for values, peak in zip((signal, error), peaks, strict=True):
        # Squares span twice the range of float32, so the run's peak is first brought into [1, 2).
        # Whatever lies more than 127 binades below it counts as 0.
        binades = jnp.maximum(_exponent(values) - _exponent(peak)[..., None] + codec.BIAS, 0)
        mantissa = values.astype(jnp.int32) & codec.BINADE - 1
        relative = (binades << codec.MANTISSA_BITS | mantissa).view(jnp.float32)
        squares.append(jnp.square(relative) * 2**_FRACTION_BITS + 0.5)
    terms = [term.astype(jnp.int32) for term in (*squares, clipped, flushed)]
    return [*peaks, *_reduce(lax.add, terms)]


def _reduce(operation: Callable[[Array, Array], Array], terms: list[Array]) -> list[Array]:
    """Reduces the last axis of all terms in one loop, which stores none of them."""
    zeros, axis = [np.zeros((), term.dtype) for term in terms], terms[0].ndim - 1
    return lax.reduce(terms, zeros, lambda left, right: list(map(operation, left, right)), [axis])


def _exponent(bits: Array) -> Array:
    return (bits >> codec.MANTISSA_BITS).astype(jnp.int32)


def _decibels(peaks: Array, sums: Array) -> Array:
    """The total power of the runs, but for a constant."""
    top = _exponent(peaks.max(initial=0))
    total = jnp.ldexp(sums.astype(jnp.float32), 2 * (_exponent(peaks) - top)).sum()
    return 10 * jnp.log10(total) + top.astype(jnp.float32) * _DB_PER_DOUBLING
