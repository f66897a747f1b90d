"""Quantizes bfloat16 rows to each kind of format, beside qwix and compiled torchao if installed."""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from cases import Case, normal
from timing import best_times, machine


def torchao(format: str, x: jax.Array) -> Callable[[], Any] | None:
    """For NVFP4 alone, since torch 2.13 cannot compile E8M0 for a CPU."""
    if format != "nvfp4" or not importlib.util.find_spec("torchao"):
        return None
    import torch
    from torchao.prototype.mx_formats import nvfp4_tensor

    def quantize(x: Any) -> Any:
        scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
        return scale, nvfp4_tensor.nvfp4_quantize(x, 16, scale)

    return partial(torch.compile(quantize), torch.tensor(np.asarray(x, np.float32)).bfloat16())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--alone", action="store_true", help="without the peers")
    options = parser.parse_args()
    shape, formats, calls = (options.size,) * 2, ("e4m3fn", "mxint8", "e2m1", "nvfp4"), {}
    for format in formats:
        case = Case("quantize", format, shape=shape, block_size=16 if format == "nvfp4" else 32)
        calls[format, "ours"] = case.ours(None).jitted()
        if not options.alone and (qwix := case.qwix()):
            calls[format, "qwix"] = qwix.jitted()
        if not options.alone and (compiled := torchao(format, normal(shape, "bfloat16"))):
            calls[format, "torchao"] = compiled
    times = dict(zip(calls, best_times(list(calls.values()), rounds=15), strict=True))
    print(f"{shape[0]} x {shape[1]}, {machine()}, milliseconds")
    for format in formats:
        cells = (f"{who} {1e3 * time:6.2f}" for (f, who), time in times.items() if f == format)
        print(f"{format:8}", *cells, sep="   ")


if __name__ == "__main__":
    main()
