"""Quantizes each weight matrix of a checkpoint in 32x32 tiles, and prints what that costs."""

import argparse
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends as live_backends
from jax.extend.backend import get_backend

import jax_mxquant as mx
from jax_mxquant._backends import choice
from jax_mxquant._compat import Target
from jax_mxquant._numerics import axes
from jax_mxquant._spec import operator_options as vendor
from jax_mxquant._spec.formats import FLOAT_DTYPES, Format
from jax_mxquant._spec.requests import Quantize
from jax_mxquant._spec.schemes import Scheme

_PROGRESS_SECONDS = 2


@dataclasses.dataclass
class Totals:
    """One format's figures, summed over the matrices."""

    format: Format
    bytes_in: int = 0
    bytes_out: int = 0
    noise: float = 0.0
    seconds: float = 0.0
    backends: set[str] = dataclasses.field(default_factory=set)

    def add(self, x: jax.Array, power: float) -> None:
        name = self.format.name
        even = axes.pad_to_multiple(x, 2, -1) if self.format.packed and x.shape[-1] % 2 else x
        # The first call may compile, so the second is timed.
        jax.block_until_ready(mx.dynamic_block_mx_quant(even, name))
        start = time.perf_counter()
        outputs = jax.block_until_ready(mx.dynamic_block_mx_quant(even, name))
        self.seconds += time.perf_counter() - start
        self.bytes_in += x.nbytes
        self.bytes_out += sum(output.nbytes for output in outputs)
        if power:
            self.noise += power / 10 ** (
                float(mx.error_report(x, name, axis=(-2, -1)).sqnr_db) / 10
            )
        request = Quantize((Scheme(self.format, vendor.TILES),), in_pairs=True)
        [platform] = (name for name, client in live_backends().items() if client is get_backend())
        self.backends.add(choice.choose(None, request, [jax.typeof(even)], Target((platform,))))

    def row(self, bytes_before: int, power: float | None) -> list[str]:
        sqnr = 10 * math.log10(power / self.noise) if power and self.noise else math.inf
        return [
            self.format.name,
            _size(bytes_before),
            _size(self.bytes_out),
            "n/a" if power is None else f"{sqnr:.2f} dB",
            f"{self.bytes_in / self.seconds / 1e9:.2f} GB/s",
            "+".join(sorted(self.backends)),
        ]


def _size(count: int) -> str:
    step = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**step:.1f} {('B', 'kB', 'MB', 'GB')[step]}"


def _example() -> dict[str, Callable[[], Any]]:
    def normal(shape: tuple[int, int]) -> np.ndarray:
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        return (0.02 * values).astype(jnp.bfloat16)

    return {"up": partial(normal, (1024, 4096)), "down": partial(normal, (4096, 1024))}


def _matrices(path: Path) -> dict[str, Callable[[], Any]]:
    """A loader for each matrix or stack of matrices, so that one at a time is in memory."""
    from jax_mxquant.checkpoint._loading import Catalog  # safetensors is optional

    def load(name: str) -> Any:
        return catalog.read([name])[name]

    catalog = Catalog.of(path)
    matrices: dict[str, Callable[[], Any]] = {}
    others, deep = [], []
    for name, pair in catalog.entries.items():
        dtype, shape = catalog.tensors[catalog.parts(name)[-1]].type
        if len(shape) < 2 or 0 in shape:
            continue
        if len(shape) > 3:
            deep.append(name)
        elif pair or dtype in (*FLOAT_DTYPES, np.float64):
            matrices[name] = partial(load, name)
        else:
            others.append(name)
    # The scales of a layer in some other quantization scheme are not weights.
    layers = {name.rpartition(".")[0] for name in others}
    for name in list(matrices):
        layer, _, part = name.rpartition(".")
        if layer in layers and "scale" in part:
            del matrices[name]
    left_out = [
        f"{len(names)} {kind} are left out, such as {names[0]!r}"
        for names, kind in [
            (others, "integer or FP8 matrices"),
            (deep, "tensors of rank 4 or more"),
        ]
        if names
    ]
    if not matrices:
        message = f"{path} holds no weight matrix in MX, or in floats of 16 bits or more"
        raise ValueError("; ".join([message, *left_out]))
    for line in left_out:
        print(line, file=sys.stderr)
    return matrices


def _survey(path: Path | None) -> None:
    matrices = _example() if path is None else _matrices(path)
    totals = [Totals(format) for format in vendor.DST_TYPES]
    bytes_before, powers, reported = 0, [], time.monotonic()
    for done, (name, load) in enumerate(matrices.items()):
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            print(f"{done} of {len(matrices)} matrices done", file=sys.stderr, flush=True)
            reported = time.monotonic()
        tensor = load()
        x = mx.dequantize(tensor) if isinstance(tensor, mx.MXArray) else jnp.asarray(tensor)
        x = x if x.dtype in FLOAT_DTYPES else x.astype(jnp.float32)
        flat = np.asarray(x).ravel()
        power = float(np.einsum("i,i", flat, flat, dtype=np.float64))
        bytes_before += tensor.nbytes
        if math.isfinite(power):
            powers.append(power)
        else:
            print(f"{name!r} holds NaN or infinity, and is left out of the SQNR", file=sys.stderr)
            power = 0
        for total in totals:
            total.add(x, power)

    signal = sum(powers) if powers else None
    source = "Built-in example" if path is None else path
    print(f"{source}: {len(matrices)} weight matrices in 32x32 tiles, on {jax.default_backend()}")
    header = ["format", "before", "after", "SQNR", "throughput", "backend"]
    for name, *cells in [header, *(total.row(bytes_before, signal) for total in totals)]:
        print(name.ljust(6) + "".join(cell.rjust(12) for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_mxquant", description=__doc__)
    parser.add_argument(
        "checkpoint",
        nargs="?",
        type=Path,
        help="a .safetensors file, a folder of shards or their index (default: an example)",
    )
    try:
        _survey(parser.parse_args().checkpoint)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
