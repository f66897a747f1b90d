"""What quantizing costs an array."""

import math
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
# Squares span twice the range of float32. Errors are summed under three gains, powers of two, and
# the first under which the largest error is at least _SMALLEST_SUMMED is used.
_GAINS = (-84, 0, 84)
_SMALLEST_SUMMED = 2.0**-42
_RUN = 256  # Partial sums are this short, so that float32 adds them accurately.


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
    format = scheme.format
    before, after = codec.float32_bits(x), codec.float32_bits(restored)

    def over(bits: Array, scale: Array) -> Array:
        return codec.divide(bits, scale, format).view(jnp.float32)

    scales = layout.repeat(scale, scheme.blocks, x.shape).astype(jnp.int32)
    top = scale.max(initial=0).astype(jnp.int32)
    # Lifted as high as is safe, errors stay clear of the subnormals, which the CPU would flush.
    lift = jnp.clip(top - 100, 0, codec.BIAS)
    error = jnp.abs(over(before, lift) - over(after, lift))
    largest, signal, clipped, flushed, *noises = _max_and_sums(
        error,
        jnp.square(over(before, top)),
        (over(before, scales) > format.largest) & (scales != NAN_SCALE),
        (before & codec.MAGNITUDE != 0) & (after & codec.MAGNITUDE == 0),
        *(jnp.square(error * 2.0**gain) for gain in _GAINS),
    )

    noise_db = 10 * jnp.log10(noises[-1]) - _GAINS[-1] * _DB_PER_DOUBLING
    for gain, noise in zip(_GAINS[-2::-1], noises[-2::-1], strict=True):
        summed_db = 10 * jnp.log10(noise) - gain * _DB_PER_DOUBLING
        noise_db = jnp.where(largest * 2.0**gain >= _SMALLEST_SUMMED, summed_db, noise_db)
    signal_db = 10 * jnp.log10(signal) + (top - lift).astype(jnp.float32) * _DB_PER_DOUBLING
    sqnr_db = jnp.where(largest == 0, jnp.inf, signal_db - noise_db)
    max_error = codec.multiply(largest, lift, np.dtype(np.float32)).view(jnp.float32)
    size = jnp.maximum(jnp.asarray(x.size, jnp.float32), 1)
    sqnr_db, max_error = (
        jnp.where(top == NAN_SCALE, jnp.nan, each) for each in (sqnr_db, max_error)
    )
    return ErrorReport(sqnr_db, max_error, clipped / size, flushed / size)


def _max_and_sums(*terms: Array) -> list[Array]:
    """The maximum of the first and the sums of the others, in one loop that stores no term."""

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        return [lax.max(left[0], right[0]), *map(lax.add, left[1:], right[1:])]

    def reduce_runs(*runs: Array) -> list[Array]:
        return lax.reduce(list(runs), [np.float32(0)] * len(runs), combine, [runs[0].ndim - 1])

    floats = [term.astype(jnp.float32) for term in terms]
    largest, *sums = layout.in_runs(reduce_runs, floats, -1, _RUN)
    return [largest.max(initial=0), *(each.sum() for each in sums)]
