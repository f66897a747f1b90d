"""The headline: both operators on bfloat16, beside qwix and one pass over the same bytes."""

import argparse

import jax
from cases import Case
from timing import best_times, machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="such as gpu (default: the package's choice)")
    parser.add_argument("--size", type=int, help="default: 4096 on a CPU, otherwise 16384")
    options = parser.parse_args()
    size = options.size or (4096 if jax.default_backend() == "cpu" else 16384)
    print(f"{size} x {size}, {machine()}, milliseconds")
    print(f"{'':15}{'ours':>9}{'one pass':>9}{'qwix':>9}{'speed-up':>9}")
    for format in ("e4m3fn", "e2m1"):
        for walk in ("rows", "columns", "tiles"):
            case = Case("operator", format, walk, (size, size))
            programs = [case.ours(options.backend), case.one_pass(), case.qwix()]
            times = best_times([each.jitted() for each in programs if each], rounds=11)
            speed_up = f"{times[2] / times[0]:8.1f}x" if programs[2] else ""
            print(
                f"{format:7}{walk:8}" + "".join(f"{1e3 * each:9.3f}" for each in times) + speed_up
            )


if __name__ == "__main__":
    main()
