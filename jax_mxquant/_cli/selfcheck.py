"""Runs a device's kernels and products beside pure JAX, and prints a table in Markdown."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jax_mxquant as mx
from jax_mxquant._backends import choice
from jax_mxquant._cli import selfcheck_cases
from jax_mxquant._cli.selfcheck_cases import DIFFERENT, Case
from jax_mxquant._spec.formats import FLOAT_DTYPES

_NOT_TAKEN = "not taken"
_WIDTHS = 18, 48, 10, 9, 9


def cases(backend: str, dtypes: list[np.dtype], shape: Any, everything: bool) -> Iterator[Case]:
    """A GPU kernel takes seconds to compile, so there the options take turns."""
    samples = [selfcheck_cases.sample(dtype, *shape) for dtype in dtypes]
    for turn, group in enumerate(selfcheck_cases.quantizing(samples, backend == "ascend")):
        yield from group if everything or backend == "ascend" else [group[7 * turn % len(group)]]
    yield from selfcheck_cases.products(*shape)


def _timed(program: Any, operands: Any) -> tuple[Any, str]:
    """The result and the best time of three calls."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = jax.block_until_ready(program(*operands))
        times.append(time.perf_counter() - start)
    return result, f"{1e6 * min(times):.0f}"


def _print_row(*cells: str) -> None:
    padded = (cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True))
    print("|", " | ".join(padded), "|", flush=True)


def check(backend: str, cases: Iterator[Case]) -> Counter[str]:
    """Prints a row for each case that the backend takes, and counts the verdicts."""
    mx.quantize(np.ones((32, 256), np.float16), "e4m3fn", backend=backend)  # It says why it cannot.
    print(f"{backend} on {jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    _print_row("Form", "Options", "Verdict", "Own, us", "XLA, us")
    _print_row(*("-" * width for width in _WIDTHS))
    verdicts: Counter[str] = Counter()
    refusals = set()
    for case in cases:
        operands = jax.device_put(case.operands)
        own, pure = (
            jax.jit(partial(case.function, backend=name))
            for name in (backend if case.is_named else None, "xla")
        )
        try:
            own.lower(*operands)
        except ValueError as error:
            if f"backend={backend!r} cannot run" not in str(error):
                raise
            refusals.add(str(error).partition(": ")[2].partition(". With")[0])
            verdicts[_NOT_TAKEN] += 1
            continue
        (got, own_time), (expected, pure_time) = _timed(own, operands), _timed(pure, operands)
        verdict = case.judge(got, expected)
        verdicts[verdict] += 1
        _print_row(case.form, case.options, verdict, own_time, pure_time)
    print("", *(f"- {_NOT_TAKEN}: {reason}" for reason in sorted(refusals)), "", sep="\n")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_mxquant.selfcheck", description=__doc__)
    parser.add_argument("backend", nargs="?", default="ascend", choices=list(choice.KERNELS))
    parser.add_argument(
        "--dtype", choices=[dtype.name for dtype in FLOAT_DTYPES], help="quantize only this dtype"
    )
    parser.add_argument(
        "--shape",
        nargs=2,
        type=int,
        default=(530, 1050),
        metavar=("ROWS", "COLUMNS"),
        help="of each of the three test matrices (default: 530 1050)",
    )
    parser.add_argument("--all", action="store_true", help="on a GPU too, try every option")
    options = parser.parse_args()
    if min(options.shape) < 32 or options.shape[1] % 2:
        parser.error(f"--shape must be 32 or more each way, with even columns; got {options.shape}")
    dtypes = [dtype for dtype in FLOAT_DTYPES if options.dtype in (None, dtype.name)]
    try:
        verdicts = check(
            options.backend, cases(options.backend, dtypes, options.shape, options.all)
        )
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items())))
    if verdicts[DIFFERENT] or verdicts.keys() == {_NOT_TAKEN}:
        sys.exit(1)
