"""How the benchmarks take a time."""

import importlib.metadata
import math
import os
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax


def best_times(
    calls: Sequence[Callable[[], Any]], rounds: int = 5, burst: float = 0.02
) -> list[float]:
    """The best time of each call in seconds. They take turns, so that a busy spell hits them all.

    A turn lasts `burst` seconds, and at least one call. On an accelerator, several calls are
    queued at a time, which hides their dispatch.
    """
    queued = 1 if jax.default_backend() == "cpu" else 20
    best = [math.inf] * len(calls)
    for call in calls:
        jax.block_until_ready(call())
    for _ in range(rounds):
        for index, call in enumerate(calls):
            deadline = time.perf_counter() + burst
            while (start := time.perf_counter()) < deadline:
                for _ in range(queued - 1):
                    call()
                jax.block_until_ready(call())
                best[index] = min(best[index], (time.perf_counter() - start) / queued)
    return best


def device_time(function: Callable[..., Any], *operands: Any) -> float:
    """Seconds that a GPU spends in a call, which for a small array is far less than dispatch."""
    from jax.experimental.mosaic.gpu import profiler

    _, milliseconds = profiler.measure(function, iterations=20)(*operands)
    return min(milliseconds) / 1e3


def machine() -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        name = f"{os.cpu_count()} {platform.machine()} cores"
    return f"{name}, jax {importlib.metadata.version('jax')}"
