"""Times every call on many kinds of input, and prints the worst gap to a target first.

A gap is a measured figure over its target, so anything above 1 is a miss.
"""

import argparse
import itertools
import math
import re
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from cases import QUANTIZING, Case, Program
from timing import best_times, device_time, machine

ON_CPU = jax.default_backend() == "cpu"
SIDE = 4096 if ON_CPU else 16384
USUAL = ("e4m3fn", "e2m1")
WALKS = ("rows", "columns", "tiles")
MAIN_CALLS = ("quantize", "dequantize", "fake_quantize")


def cases(seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)

    def drawn(low: int, high: int, rank: int = 2) -> tuple[int, ...]:
        return tuple(32 * int(each) for each in rng.integers(low // 32, high // 32, rank))

    def each(
        calls: tuple[str, ...], formats: tuple[str, ...], walks: tuple[str, ...], **rest: object
    ) -> list[Case]:
        rest.setdefault("shape", drawn(2048, 3584))
        return [Case(*values, **rest) for values in itertools.product(calls, formats, walks)]

    rows, square = ("rows",), (SIDE, SIDE)
    yield from each(("operator", "dequantize", "fake_quantize"), USUAL, WALKS, shape=square)
    yield from each(("quantize_dual", "mT", "error_report"), USUAL, rows, shape=square)
    yield from each(MAIN_CALLS, USUAL, WALKS, shape=drawn(1024, 2048))
    yield from each(
        MAIN_CALLS,
        USUAL,
        WALKS,
        shape=tuple(n - 2 * int(rng.integers(1, 16)) for n in drawn(2048, 3584)),
    )
    yield from each((*MAIN_CALLS, "mT"), ("e2m1",), rows, shape=(50257, 199))
    yield from each(MAIN_CALLS, USUAL, ("middle",), shape=(4, *drawn(512, 1024, 1), 16, 128))
    for dtype in ("float16", "float32"):
        yield from each(MAIN_CALLS, USUAL, WALKS, dtype=dtype)
    yield from each(MAIN_CALLS, ("e5m2", "e2m3", "e3m2", "e1m2"), rows)
    for round_mode in ("round", "floor", "stochastic"):
        yield from each(("quantize", "fake_quantize"), USUAL, WALKS, round_mode=round_mode)
    for block_size in (16, 48, 128, 1024):
        yield from each(
            ("quantize", "dequantize"), USUAL, WALKS, block_size=block_size, shape=(3072, 3072)
        )
    yield from each(("operator", *MAIN_CALLS), USUAL, rows, interface="eager")
    yield from each(
        ("operator", "dequantize"), USUAL, WALKS, interface="vmap", shape=(8, *drawn(512, 1280))
    )
    yield from each(("quantize", "fake_quantize"), USUAL, WALKS, interface="step")
    for shape in [
        (1, 4096),
        (256, 1024),
        (32, 1024, 128),
        (2880, 2880),
        (4096, 14336),
        (12960, 12960),
    ]:
        yield from each(("quantize", "dequantize"), USUAL, rows, shape=shape)
    yield from each(("operator", *MAIN_CALLS), USUAL, rows, interface="eager", shape=(4, 64))
    yield from each(
        ("matmul", "matmul_backward"), USUAL, rows, shape=(1024, 1024) if ON_CPU else (8192, 8192)
    )


class Row(NamedTuple):
    case: Case
    ours: float
    one_pass: float
    qwix: float | None
    gaps: dict[str, float]

    def __str__(self) -> str:
        worst = max(self.gaps, key=self.gaps.__getitem__)
        peer = f"{self.qwix / self.ours:7.1f}" if self.qwix else " " * 7
        missed = ", ".join(
            f"{name} {gap:.2f}" for name, gap in self.gaps.items() if gap > 1 or name == worst
        )
        figures = f"{1e3 * self.ours:9.3f}{self.ours / self.one_pass:7.1f}{peer}"
        return f"{self.case!s:58}{figures}  {missed}"


def measure(case: Case, backend: str | None) -> Row:
    program, peer = case.ours(backend), case.qwix()
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(program.function).lower(*program.operands).compile()
    compile_time = time.perf_counter() - start

    # Calls that some targets compare with, timed in turn with ours.
    calls = {"ours": program.jitted(), "pass": case.one_pass().jitted()}
    if case.interface == "eager":
        calls["ours"] = partial(program.function, *program.operands)
        calls["trivial"] = Program(lambda x: x + 1, (jax.numpy.ones(8),)).jitted()
    if peer:
        calls["qwix"] = peer.jitted()
    whole = tuple(n + -n % 32 for n in case.shape)
    if len(whole) == 2 and whole != case.shape and min(case.shape) > 32:
        calls["whole"] = replace(case, shape=whole).ours(backend).jitted()
    if case.round_mode == "stochastic":
        calls["nearest"] = replace(case, round_mode="rint").ours(backend).jitted()
    times = dict(zip(calls, best_times(list(calls.values())), strict=True))

    size, ours = math.prod(case.shape), times["ours"]
    gaps = _cpu_gaps(case, times) if ON_CPU else _gpu_gaps(case, times, program)
    if "trivial" in times and size < 1000:
        gaps["2x a trivial call"] = ours / times["trivial"] / 2
    if ON_CPU:
        gaps["0.5 s to compile"] = compile_time / 0.5
    if ON_CPU and size >= 10**6 and not case.call.startswith("matmul"):
        memory = compiled.memory_analysis()
        gaps["0.6 in temporaries"] = memory.temp_size_in_bytes / memory.argument_size_in_bytes / 0.6
    return Row(case, ours, times["pass"], times.get("qwix"), gaps)


def _cpu_gaps(case: Case, times: dict[str, float]) -> dict[str, float]:
    gaps, size, ours = {}, math.prod(case.shape), times["ours"]
    if "qwix" in times and size >= 10**6:
        factor = 2
        if case.call in QUANTIZING and case.dtype == "bfloat16" and size >= 4096**2:
            factor = 50 if case.is_fp4 else 15
        gaps[f"{factor}x qwix or 1.5 passes"] = ours / max(
            times["qwix"] / factor, 1.5 * times["pass"]
        )
    if "whole" in times:
        gaps["1.3x the whole shape"] = ours / times["whole"] / 1.3
    if "nearest" in times:
        gaps["3x nearest"] = ours / times["nearest"] / 3
    return gaps


def _gpu_gaps(case: Case, times: dict[str, float], program: Program) -> dict[str, float]:
    ours = times["ours"]
    if case.call.startswith("matmul"):
        return {"1.1x the plain product": ours / times["pass"] / 1.1}
    if math.prod(case.shape) < 10**7:
        pure = case.ours("xla")
        ratio = device_time(program.function, *program.operands) / device_time(
            pure.function, *pure.operands
        )
        return {"pure JAX, in device time": ratio}
    if case.call in QUANTIZING and case.shape == (SIDE, SIDE):
        limit = 250 if case.is_fp4 else 280
        return {f"{limit} us": ours / (limit * 1e-6)}
    return {
        "85% of a copy": 0.85 * ours / times["pass"],
        "qwix": ours / times.get("qwix", math.inf),
    }


def plot(rows: list[Row], path: str) -> None:
    import matplotlib.pyplot as plt

    calls = sorted({row.case.call for row in rows})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for is_fp4, label, shift in ((False, "FP8", 0.15), (True, "FP4", -0.15)):
        chosen = [row for row in rows if row.case.is_fp4 == is_fp4]
        heights = [calls.index(row.case.call) + shift for row in chosen]
        axes.scatter([row.qwix / row.ours for row in chosen], heights, s=22, alpha=0.6, label=label)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as qwix (one dot for each case)", title=machine())
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(calls)), calls)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes")
    parser.add_argument("--only", default="", help="a regular expression that cases must match")
    parser.add_argument("--backend", help="such as gpu (default: the package's choice)")
    parser.add_argument("--plot", metavar="PNG", help="draws the speed-ups over qwix")
    options = parser.parse_args()
    chosen = [case for case in cases(options.seed) if re.search(options.only, str(case))]
    rows = []
    for done, case in enumerate(chosen):
        print(f"{done} of {len(chosen)} cases done", end="\r", file=sys.stderr, flush=True)
        try:
            rows.append(measure(case, options.backend))
        except ValueError as error:
            if f"backend={options.backend!r} cannot run" not in str(error):
                raise
            rows.append(measure(case, None))
    rows.sort(key=lambda row: -max(row.gaps.values()))
    print(f"{machine():58}{'ms':>9}{'passes':>7}{'x qwix':>7}  gaps")
    print(*rows, sep="\n")
    print(f"{sum(max(row.gaps.values()) > 1 for row in rows)} of {len(rows)} cases miss a target")
    if compared := [row for row in rows if row.qwix and math.prod(row.case.shape) >= 10**6]:
        mean = statistics.geometric_mean(row.qwix / row.ours for row in compared)
        print(
            f"Geometric mean of {len(compared)} cases from a million elements up: {mean:.1f}x qwix"
        )
        if options.plot:
            plot(compared, options.plot)


if __name__ == "__main__":
    main()
