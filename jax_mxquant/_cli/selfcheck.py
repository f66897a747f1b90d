"""Runs a device's kernel beside pure JAX, over both operators and all their options."""

import argparse
import itertools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_mxquant as mx
from jax_mxquant._backends import choice
from jax_mxquant._backends.xla.quantize import block_maxima
from jax_mxquant._numerics import axes, packing
from jax_mxquant._spec import operator_options as vendor
from jax_mxquant._spec.formats import FLOAT_DTYPES, Format
from jax_mxquant._spec.requests import Quantize
from jax_mxquant._spec.schemes import Blocks, Scheme

_BLOCKS = (vendor.TILES, Blocks((-1,), 32), Blocks((-2,), 32), Blocks((-1,), 96))


class Case(NamedTuple):
    dtype: np.dtype
    format: Format
    blocks: Blocks
    round_mode: str
    scale_alg: int
    dst_type_max: float

    def __str__(self) -> str:
        blocked, size = self.blocks
        walk = "tiles" if self.blocks.are_tiles else "rows" if blocked == (-1,) else "columns"
        return (
            f"{walk:7} {size:2} {self.dtype.name:8} {self.format.name:6} {self.round_mode:5} "
            f"scale_alg={self.scale_alg} dst_type_max={self.dst_type_max}"
        )

    def request(self) -> Quantize:
        rule = vendor.scale_rules(self.format, self.blocks)[self.scale_alg, self.dst_type_max]
        return Quantize((Scheme(self.format, self.blocks, rule, self.round_mode),), in_pairs=True)

    def operator(self) -> Callable[..., Any]:
        operator: Callable[..., Any] = mx.dynamic_block_mx_quant
        if self.blocks != vendor.TILES:
            axis, size = self.blocks.axes[0], self.blocks.size
            operator = partial(mx.dynamic_mx_quant, axis=axis, block_size=size)
        options = {
            name: getattr(self, name) for name in ("round_mode", "scale_alg", "dst_type_max")
        }
        return partial(operator, dst_type=self.format.name, **options)


def _cases(dtypes: list[np.dtype]) -> Iterator[Case]:
    for dtype, format, blocks in itertools.product(dtypes, vendor.DST_TYPES, _BLOCKS):
        for mode in vendor.round_modes(format):
            for algorithm, maximum in vendor.scale_rules(format, blocks):
                if (algorithm, maximum) != (2, 0):  # which is (2, 6) again
                    yield Case(dtype, format, blocks, mode, algorithm, maximum)


def _sample(dtype: np.dtype, rows: int, columns: int) -> np.ndarray:
    """Three matrices: ordinary values with ties, tiles of every magnitude, and special values."""
    rng, info = np.random.default_rng(0), jnp.finfo(dtype)
    x = rng.standard_normal((3, rows, columns))
    x[0, ::2] = np.round(x[0, ::2] * 8) / 8
    exponents = np.linspace(
        info.minexp - 6, info.maxexp - 4, (rows + 31) // 32 * ((columns + 31) // 32)
    )
    tiles = 2.0 ** np.round(exponents).reshape((rows + 31) // 32, -1)
    x[1] *= np.kron(tiles, np.ones((32, 32)))[:rows, :columns]
    x[2, :32, :32] = 0
    specials = [np.nan, np.inf, -np.inf, -0.0, float(info.max), -float(info.smallest_subnormal)]
    x[2, -1, rng.choice(columns, len(specials), replace=False)] = specials
    return x.astype(dtype)


def _codes(y: Any, format: Format) -> np.ndarray:
    data = np.asarray(y).view(np.uint8)
    return packing.unpack(data) if format.packed else data


def _may_flush(case: Case, x: np.ndarray, paired: jax.Array) -> np.ndarray:
    """The elements that an Ascend device may turn into signed zeros: see docs/ascend.md."""
    compact = packing.from_paired(paired, case.blocks, x.shape)
    scale = np.asarray(axes.repeat(compact, case.blocks, x.shape))
    value = x.astype(np.float64)
    subnormal = np.abs(value) < 2.0**-126
    normals = block_maxima(jnp.asarray(~subnormal, jnp.uint8), case.blocks)
    return (
        (scale == 0) & (case.blocks != vendor.TILES and case.scale_alg != 1)
        | subnormal & (case.dtype == jnp.bfloat16)
        | (np.asarray(axes.repeat(normals, case.blocks, x.shape)) == 0)
        | (case.round_mode == "floor") & (value < 0) & (-value < 2.0 ** (scale - 127.0 - 134))
    )


def _verdict(case: Case, x: np.ndarray, got: Any, expected: Any, backend: str) -> str:
    for ours, theirs in zip(got[1:], expected[1:], strict=True):
        if not np.array_equal(np.asarray(ours).view(np.uint8), np.asarray(theirs).view(np.uint8)):
            return "DIFFERENT"
    codes, wanted = _codes(got[0], case.format), _codes(expected[0], case.format)
    if np.array_equal(codes, wanted):
        return "same"
    signed_zero = wanted & 1 << case.format.element.bits - 1
    allowed = (codes == wanted) | (codes == signed_zero) & _may_flush(case, x, expected[1])
    return "documented" if backend == "ascend" and allowed.all() else "DIFFERENT"


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result and the best time of three calls, in microseconds."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return result, 1e6 * min(times)


def check(backend: str, dtypes: list[np.dtype], rows: int, columns: int) -> Counter[str]:
    """Prints a line for each case that the backend takes, and counts the verdicts."""
    samples = {dtype: _sample(dtype, rows, columns) for dtype in dtypes}
    verdicts: Counter[str] = Counter()
    refusals = set()
    for case in _cases(dtypes):
        x = jnp.asarray(samples[case.dtype])
        if reason := choice.KERNELS[backend].refusal(case.request(), jax.typeof(x)):
            refusals.add(reason)
            verdicts["not taken"] += 1
            continue
        got, kernel_time = _timed(partial(case.operator(), x, backend=backend))
        expected, pure_time = _timed(partial(case.operator(), x, backend="xla"))
        verdict = _verdict(case, samples[case.dtype], got, expected, backend)
        verdicts[verdict] += 1
        print(
            f"{case}  {verdict:10} {backend} {kernel_time:7.0f} us  xla {pure_time:7.0f} us",
            flush=True,
        )
    for reason in sorted(refusals):
        print(f"not taken: {reason}")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_mxquant.selfcheck", description=__doc__)
    parser.add_argument("backend", nargs="?", default="ascend", choices=list(choice.KERNELS))
    parser.add_argument(
        "--dtype", choices=[dtype.name for dtype in FLOAT_DTYPES], help="only this input dtype"
    )
    parser.add_argument(
        "--shape",
        nargs=2,
        type=int,
        default=(530, 1050),
        metavar=("ROWS", "COLUMNS"),
        help="of each of the three test matrices (default: 530 1050)",
    )
    options = parser.parse_args()
    if min(options.shape) < 32 or options.shape[1] % 2:
        parser.error(f"--shape must be 32 or more each way, with even columns; got {options.shape}")
    dtypes = [dtype for dtype in FLOAT_DTYPES if options.dtype in (None, dtype.name)]
    try:
        verdicts = check(options.backend, dtypes, *options.shape)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    if verdicts["DIFFERENT"] or verdicts.keys() == {"not taken"}:
        sys.exit(1)
