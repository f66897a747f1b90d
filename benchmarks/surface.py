"""Times every call on many kinds of input, and prints the worst gap to a target first.

A gap is a measured figure over its target, so anything above 1 is a miss.
"""

import argparse
import itertools
import math
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import model_cases
import numpy as np
from cases import QUANTIZING, Case, Program
from timing import best_times, device_time, machine
from tqdm import tqdm

ON_CPU = jax.default_backend() == "cpu"
SIDE = 4096 if ON_CPU else 16384
USUAL = ("e4m3fn", "e2m1")
TRIVIAL = Program(lambda x: x + 1, (jax.numpy.ones(8),)).jitted()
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
    for format, block_size in (("mxint8", 32), ("nvfp4", 16)):
        for shape, interface in itertools.product(
            [(4, 64), drawn(2048, 3584), drawn(8192, 10240)], ["jit", "eager"]
        ):
            yield from each(
                MAIN_CALLS, (format,), rows, shape=shape, block_size=block_size, interface=interface
            )
        yield from each(MAIN_CALLS, (format,), WALKS[1:], block_size=block_size)
    yield from each(("operator", *MAIN_CALLS), USUAL, rows, interface="eager", shape=(4, 64))
    yield from each(
        ("matmul", "matmul_backward"), USUAL, rows, shape=(1024, 1024) if ON_CPU else (8192, 8192)
    )


class Row(NamedTuple):
    case: Case
    ours: float
    one_pass: float
    qwix: float | None
    torchao: float | None
    gaps: dict[str, float]

    @property
    def lead(self) -> float | None:
        """Over the faster peer."""
        return min((t / self.ours for t in (self.qwix, self.torchao) if t), default=None)

    def __str__(self) -> str:
        worst = max(self.gaps, key=self.gaps.__getitem__)
        peer = f"{self.lead:7.1f}" if self.lead else " " * 7
        missed = ", ".join(
            f"{name} {gap:.2f}" for name, gap in self.gaps.items() if gap > 1 or name == worst
        )
        figures = f"{1e3 * self.ours:9.3f}{self.ours / self.one_pass:7.1f}{peer}"
        return f"{self.case!s:58}{figures}  {missed}"


def measure(case: Case, backend: str | None) -> Row:
    program = case.ours(backend)
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(program.function).lower(*program.operands).compile()
    compile_time = time.perf_counter() - start

    # Calls that some targets compare with, timed in turn with ours.
    calls = {"ours": program.jitted(), "pass": case.one_pass().jitted()}
    if case.interface == "eager":
        calls["ours"] = partial(program.function, *program.operands)
        calls["trivial"] = TRIVIAL
    calls |= case.peers()
    if case.call == "fake_quantize":
        calls["quantize"] = replace(case, call="quantize").ours(backend).jitted()
    whole = tuple(n + -n % 32 for n in case.shape)
    if len(whole) == 2 and whole != case.shape and min(case.shape) > 32:
        calls["whole"] = replace(case, shape=whole).ours(backend).jitted()
    if case.round_mode == "stochastic":
        calls["nearest"] = replace(case, round_mode="rint").ours(backend).jitted()
    times = dict(zip(calls, best_times(list(calls.values())), strict=True))

    size, ours = math.prod(case.shape), times["ours"]
    gaps = _cpu_gaps(case, times) if ON_CPU else _gpu_gaps(case, times, program)
    if "trivial" in times and size < 1000:
        gaps["2.5x a trivial call"] = ours / times["trivial"] / 2.5
    if ON_CPU:
        gaps["0.5 s to compile"] = compile_time / 0.5
    if ON_CPU and size >= 10**6 and not case.call.startswith("matmul"):
        memory = compiled.memory_analysis()
        gaps["0.6 in temporaries"] = memory.temp_size_in_bytes / memory.argument_size_in_bytes / 0.6
    return Row(case, ours, times["pass"], times.get("qwix"), times.get("torchao"), gaps)


def _cpu_gaps(case: Case, times: dict[str, float]) -> dict[str, float]:
    gaps, size, ours = {}, math.prod(case.shape), times["ours"]
    if "qwix" in times and size >= 10**6:
        factor = 1.5 if case.call == "mT" else 2
        gaps[f"{factor}x qwix or 1.5 passes"] = ours / max(
            times["qwix"] / factor, 1.5 * times["pass"]
        )
    if "torchao" in times and case.call in QUANTIZING and case.shape == (SIDE, SIDE):
        factor = 20 if case.is_fp4 else 6
        gaps[f"{factor}x torchao"] = ours * factor / times["torchao"]
    if "quantize" in times and size >= 10**6:
        gaps["1.2x quantize"] = ours / times["quantize"] / 1.2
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
        axes.scatter([row.lead for row in chosen], heights, s=22, alpha=0.6, label=label)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set(
        xscale="log",
        xlabel="times as fast as the faster peer (one dot for each case)",
        title=machine(),
    )
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(calls)), calls)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def quantizing(options: argparse.Namespace) -> None:
    chosen = [case for case in cases(options.seed) if re.search(options.only, str(case))]
    rows = []
    for case in tqdm(chosen, leave=False):
        try:
            rows.append(measure(case, options.backend))
        except ValueError as error:
            if f"backend={options.backend!r} cannot run" not in str(error):
                raise
            rows.append(measure(case, None))
    rows.sort(key=lambda row: -max(row.gaps.values()))
    print(f"{machine():58}{'ms':>9}{'passes':>7}{'lead':>7}  gaps")
    print(*rows, sep="\n")
    print(f"{sum(max(row.gaps.values()) > 1 for row in rows)} of {len(rows)} cases miss a target")
    compared = [row for row in rows if row.qwix and math.prod(row.case.shape) >= 10**6]
    for name, group in {
        "MX": [row for row in compared if row.case.format != "nvfp4"],
        "NVFP4": [row for row in compared if row.case.format == "nvfp4"],
    }.items():
        if group:
            over_qwix = statistics.geometric_mean(row.qwix / row.ours for row in group)
            lead = statistics.geometric_mean(row.lead for row in group)
            print(
                f"{len(group)} {name} cases from a million elements up, geometric mean: "
                f"{over_qwix:.1f}x qwix, {lead:.1f}x the faster peer"
            )
    if options.plot:
        plot(compared, options.plot)


def measure_pair(size: str, pair: model_cases.Pair) -> tuple[float, str]:
    """Its worst gap, and its line."""
    jax.clear_caches()
    start, jitted = time.perf_counter(), pair.ours.jitted()
    jax.jit(pair.ours.function).lower(*pair.ours.operands).compile()
    first = time.perf_counter() - start
    calls = jitted, partial(pair.ours.function, *pair.ours.operands), pair.plain.jitted(), TRIVIAL
    ours, eager, plain, trivial = best_times(calls, rounds=3)
    gaps = {"0.5 s to compile": first / 0.5}
    if size != "small":
        gaps["1.5x plain JAX"] = ours / max(plain, 10 * trivial) / 1.5
    elif pair.is_one_call:  # The jitted call does the same arithmetic.
        gaps["2.5x a trivial call"] = (eager - ours + trivial) / trivial / 2.5
    missed = ", ".join(f"{name} {gap:.2f}" for name, gap in gaps.items() if gap > 1)
    figures = f"{1e3 * ours:9.3f}{1e3 * eager:9.3f}{ours / plain:8.2f}{first:7.2f}"
    return max(gaps.values()), f"{pair.name:58}{figures}  {missed}"


def models(options: argparse.Namespace) -> None:
    pairs = (
        each
        for each in model_cases.pairs(options.seed)
        if re.search(options.only, f"{each[0]} {each[1].name}")
    )
    rows = sorted((measure_pair(*each) for each in tqdm(pairs, leave=False)), reverse=True)
    print(f"{machine():58}{'jit, ms':>9}{'eager':>9}{'/ plain':>8}{'first':>7}  gaps")
    print(*(line for _, line in rows), sep="\n")
    print(f"{sum(gap > 1 for gap, _ in rows)} of {len(rows)} cases miss a target")


def commands(options: argparse.Namespace) -> None:
    print(*model_cases.commands(options.seed), sep="\n")


PARTS = {part.__name__: part for part in (quantizing, models, commands)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="default: all")
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes")
    parser.add_argument("--only", default="", help="a regular expression that cases must match")
    parser.add_argument("--backend", help="such as gpu (default: the package's choice)")
    parser.add_argument("--plot", metavar="PNG", help="draws the leads in quantizing")
    options = parser.parse_args()
    for part in [options.part] if options.part else PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
