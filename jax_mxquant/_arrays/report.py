"""What quantizing costs an array."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_mxquant._arrays import quantization
from jax_mxquant._arrays.arguments import Axis, Input
from jax_mxquant._backends import sharding
from jax_mxquant._backends.xla.dequantize import factors_over
from jax_mxquant._numerics import axes, floats, scales
from jax_mxquant._primitives.quantize import quantize
from jax_mxquant._spec.encodings import Stored
from jax_mxquant._spec.formats import FormatLike
from jax_mxquant._spec.requests import Quantize, RoundTrip
from jax_mxquant._spec.schemes import Scheme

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


def error_report(
    x: Input,
    format: FormatLike,
    *,
    axis: Axis = -1,
    block_size: int | None = None,
    scale_rule: str | None = None,
    round_mode: str | None = "rint",
    key: Array | None = None,
    backend: str | None = None,
) -> ErrorReport:
    """Compares x with what `fake_quantize` makes of it, under the same options.

    If x holds a NaN or an infinity, `sqnr_db` and `max_error` are NaN. There is no gradient.
    """
    options = format, axis, block_size, scale_rule, round_mode, backend
    return quantization.call(_report, x, key, *options)


def _report(scheme: Scheme, backend: str | None, x: Array, key: Array | None) -> ErrorReport:
    x = lax.stop_gradient(x)
    [stored] = quantize(Quantize((scheme,)), backend, x, key)
    restored = quantize(RoundTrip(scheme), backend, x, key)
    results = ErrorReport._make([sharding.result_type(jax.typeof(x), (), jnp.float32)] * 4)
    return sharding.automatically(partial(_compare, scheme), results, x, restored, stored)


def _terms(scheme: Scheme, x: Array, restored: Array, stored: Stored) -> list[Array]:
    """For each element: its lifted magnitude and error, and whether it is clipped or flushed."""
    format, scale = scheme.format, scales.of(scheme.format)
    before, after = (floats.float32_bits(each) & floats.MAGNITUDE for each in (x, restored))
    factors = factors_over(x.shape, format, scheme.blocks, stored.scale, stored.tensor_scale)
    over_scale = floats.as_float(scale.divide(before, factors, format.element))
    clipped = (over_scale > format.element.largest) & ~scale.is_nan(factors)
    flushed = (before != 0) & (after == 0)
    return [_lifted(before), _lifted_distance(before, after), clipped, flushed]


def _compare(scheme: Scheme, x: Array, restored: Array, stored: Stored) -> ErrorReport:
    """Sums the terms in runs, and then the runs.

    A run's power is its sum of relative squares, times the square of its peak's binade. Keeping
    the two apart, and adding the binades as decibels, nothing overflows or underflows.
    """
    runs = axes.in_runs(_summarize, _terms(scheme, x, restored, stored), -1, _RUN)
    signal_peaks, error_peaks, signal_sums, error_sums, *counts = runs
    largest = error_peaks.max(initial=0)
    has_nan = signal_peaks.max(initial=0) >= np.uint32(floats.INFINITY + _LIFT * floats.BINADE)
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
    normal = magnitude.astype(jnp.uint32) + _LIFT * floats.BINADE
    return jnp.where(magnitude < floats.BINADE, subnormal, normal)


def _lowered(lifted: Array) -> Array:
    """Undoes `_lifted`."""
    subnormal = (lifted.view(jnp.float32) * 2.0 ** (149 - _LIFT)).astype(jnp.uint32)
    normal = lifted - _LIFT * floats.BINADE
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
    return jnp.where(_exponent(jnp.maximum(one, other)) < floats.BIAS, small, large)


def _summarize(signal: Array, error: Array, clipped: Array, flushed: Array) -> list[Array]:
    """For each run: two lifted peaks, two sums of squares relative to them, and two counts."""
    peaks = _reduce(lax.max, [signal, error])
    squares = []
    for values, peak in zip((signal, error), peaks, strict=True):
        # Squares span twice the range of float32, so the run's peak is first brought into [1, 2).
        # Whatever lies more than 127 binades below it counts as 0.
        binades = jnp.maximum(_exponent(values) - _exponent(peak)[..., None] + floats.BIAS, 0)
        mantissa = values.astype(jnp.int32) & floats.BINADE - 1
        relative = (binades << floats.MANTISSA_BITS | mantissa).view(jnp.float32)
        squares.append(jnp.square(relative) * 2**_FRACTION_BITS + 0.5)
    terms = [term.astype(jnp.int32) for term in (*squares, clipped, flushed)]
    return [*peaks, *_reduce(lax.add, terms)]


def _reduce(operation: Callable[[Array, Array], Array], terms: list[Array]) -> list[Array]:
    """Reduces the last axis of all terms in one loop, which stores none of them."""
    zeros, axis = [np.zeros((), term.dtype) for term in terms], terms[0].ndim - 1
    return lax.reduce(terms, zeros, lambda left, right: list(map(operation, left, right)), [axis])


def _exponent(bits: Array) -> Array:
    return (bits >> floats.MANTISSA_BITS).astype(jnp.int32)


def _decibels(peaks: Array, sums: Array) -> Array:
    """The total power of the runs, but for a constant."""
    top = _exponent(peaks.max(initial=0))
    total = jnp.ldexp(sums.astype(jnp.float32), 2 * (_exponent(peaks) - top)).sum()
    return 10 * jnp.log10(total) + top.astype(jnp.float32) * _DB_PER_DOUBLING
