"""Quantizes each weight matrix of a checkpoint in 32x32 tiles, and prints what that costs."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends as live_backends
from jax.extend.backend import get_backend

import jax_mxquant as mx
from jax_mxquant import _terminal
from jax_mxquant._backends import choice
from jax_mxquant._cli import sqnr
from jax_mxquant._cli.sqnr import Power
from jax_mxquant._compat import Target
from jax_mxquant._numerics import axes
from jax_mxquant._spec import operator_options as vendor
from jax_mxquant._spec.formats import FLOAT_DTYPES, Format
from jax_mxquant._spec.requests import Quantize
from jax_mxquant._spec.schemes import Scheme, Shape


class Matrix(NamedTuple):
    """One at a time is in memory."""

    nbytes: int
    load: Callable[[], Any]


@functools.cache
def _operator(format: Format, shape: Shape, dtype: np.dtype) -> Callable[..., Any]:
    """Compiled ahead, so that its one run can be timed."""
    operator = jax.jit(lambda x: mx.dynamic_block_mx_quant(x, format.name))
    return operator.lower(jax.ShapeDtypeStruct(shape, dtype)).compile()


@dataclasses.dataclass
class Totals:
    """One format's figures, summed over the matrices."""

    format: Format
    bytes_in: int = 0
    bytes_out: int = 0
    power: Power | None = None
    seconds: float = 0.0
    backends: set[str] = dataclasses.field(default_factory=set)

    def add(self, x: jax.Array, has_error: bool) -> bool:
        """Returns False if x was to count in the SQNR, but is not finite."""
        even = axes.pad_to_multiple(x, 2, -1) if self.format.packed and x.shape[-1] % 2 else x
        operator = _operator(self.format, even.shape, jax.block_until_ready(even).dtype)
        start = time.perf_counter()
        outputs = jax.block_until_ready(operator(even))
        self.seconds += time.perf_counter() - start
        self.bytes_in += x.nbytes
        self.bytes_out += sum(output.nbytes for output in outputs)
        request = Quantize((Scheme(self.format, vendor.TILES),), in_pairs=True)
        [platform] = (name for name, client in live_backends().items() if client is get_backend())
        self.backends.add(choice.choose(None, request, [jax.typeof(even)], Target((platform,))))
        if not has_error:
            return True
        q = mx.MXArray.from_ascend(outputs[0], outputs[1], self.format.name, dtype=x.dtype)
        [power] = sqnr.powers(even, mx.dequantize(q), [slice(None)])
        if power.is_finite:
            self.power = power.plus(self.power or Power())
        return power.is_finite

    def row(self, bytes_before: int) -> list[str]:
        return [
            self.format.name,
            _terminal.size(bytes_before),
            _terminal.size(self.bytes_out),
            sqnr.decibels(self.power.sqnr_db if self.power else None),
            f"{self.bytes_in / self.seconds / 1e9:.2f} GB/s",
            "+".join(sorted(self.backends)),
        ]


def _example() -> dict[str, Matrix]:
    def normal(shape: tuple[int, int]) -> np.ndarray:
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        return (0.02 * values).astype(jnp.bfloat16)

    up, down = normal((1024, 4096)), normal((4096, 1024))
    return {"up": Matrix(up.nbytes, lambda: up), "down": Matrix(down.nbytes, lambda: down)}


def _matrices(path: Path) -> dict[str, Matrix]:
    # safetensors is optional.
    from jax_mxquant._cli.matrices import Matrices
    from jax_mxquant.checkpoint._catalog import Catalog
    from jax_mxquant.checkpoint._loading import read

    def load(name: str) -> Any:
        return read(catalog, [name])[name]

    catalog = Catalog.of(path)
    floats, quantized, others, deep = Matrices.of(catalog)
    remarks = [
        f"{len(names)} {remark}, such as {names[0]!r}"
        for names, remark in [
            (others, "integer or FP8 matrices are left out"),
            (deep, "tensors of rank 4 or more are left out"),
            (quantized, "matrices are already in MX, and are left out of the SQNR"),
        ]
        if names
    ]
    if not floats and not quantized:
        message = f"{path} holds no weight matrix in MX, or in floats of 16 bits or more"
        raise ValueError("; ".join([message, *remarks]))
    for line in remarks:
        print(line, file=sys.stderr)
    return {n: Matrix(catalog.nbytes(n), functools.partial(load, n)) for n in floats + quantized}


def run(path: Path | None) -> None:
    matrices = _example() if path is None else _matrices(path)
    totals = [Totals(format) for format in vendor.DST_TYPES]
    bytes_before = sum(matrix.nbytes for matrix in matrices.values())
    with _terminal.progress_in_bytes(bytes_before) as bar:
        for name, (nbytes, load) in matrices.items():
            tensor = load()
            # Its error was made when it was quantized, and the original is gone.
            is_quantized = isinstance(tensor, mx.MXArray)
            x = mx.dequantize(tensor) if is_quantized else jnp.asarray(tensor)
            x = x if x.dtype in FLOAT_DTYPES else x.astype(jnp.float32)
            finite = [total.add(x, has_error=not is_quantized) for total in totals]
            if not all(finite):
                bar.write(
                    f"{name!r} holds NaN or infinity, and is left out of the SQNR", sys.stderr
                )
            bar.update(nbytes)

    source = "Built-in example" if path is None else _terminal.printable(path)
    print(f"{source}: {len(matrices)} weight matrices in 32x32 tiles, on {jax.default_backend()}")
    header = ["format", "before", "after", "SQNR", "throughput", "backend"]
    print(*_terminal.table([header, *(total.row(bytes_before) for total in totals)]), sep="\n")
