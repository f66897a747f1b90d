"""Quantizes bfloat16 to each kind of format, beside qwix and compiled torchao if installed."""

import argparse

import jax
from cases import Case
from timing import best_times, machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", type=int, default=4096 if jax.default_backend() == "cpu" else 16384
    )
    parser.add_argument("--backend", help="such as gpu (default: the package's choice)")
    options = parser.parse_args()
    shape, walks = (options.size,) * 2, ("rows", "columns", "tiles")
    cases = [Case("operator", f, walk, shape) for f in ("e4m3fn", "e2m1") for walk in walks]
    if not options.backend:
        cases += [
            Case("quantize", "mxint8", shape=shape),
            Case("quantize", "nvfp4", shape=shape, block_size=16),
        ]
    print(f"{machine()}, milliseconds")
    for case in cases:
        calls = {"ours": case.ours(options.backend).jitted(), "a pass": case.one_pass().jitted()}
        calls |= case.peers()
        times = dict(zip(calls, best_times(list(calls.values()), rounds=10), strict=True))
        peers = [times[name] for name in ("qwix", "torchao") if name in times]
        lead = [f"{min(peers) / times['ours']:.1f}x the faster peer"] if peers else []
        print(
            f"{case!s:40}",
            *(f"{name} {1e3 * time:.2f}" for name, time in times.items()),
            *lead,
            sep="   ",
        )


if __name__ == "__main__":
    main()
