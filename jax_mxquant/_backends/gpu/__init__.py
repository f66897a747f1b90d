"""NVIDIA GPUs: one Mosaic GPU kernel."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray

from jax_mxquant import _compat
from jax_mxquant._backends.gpu import folding
from jax_mxquant._backends.kernel import Multiplier, Obstacle
from jax_mxquant._backends.tensor_cores import TensorCores
from jax_mxquant._compat import Target
from jax_mxquant._spec.formats import E1M2, E2M1, E4M3FN, E5M2, Format
from jax_mxquant._spec.requests import Quantize, RoundTrip


@dataclasses.dataclass(frozen=True)
class GpuKernel:
    platforms: tuple[str, ...] = ("cuda",)
    multiplier: Multiplier = dataclasses.field(default_factory=TensorCores)
    formats: tuple[Format, ...] = (E4M3FN, E5M2, E2M1, E1M2)
    # Its bytes have not been checked on a real GPU: see docs/backends.md.
    automatic: bool = False
    native: bool = True  # see `codec`
    interpret: Any = None

    def obstacle(self, target: Target) -> Obstacle | None:
        if not _compat.has_mosaic_gpu():
            return Obstacle(f"it needs jax 0.11 or newer, and this is {jax.__version__}")
        if target.capability is not None and target.capability < 9:
            return Obstacle(f"it needs Hopper or newer; got compute capability {target.capability}")
        return None

    def refusal(self, request: Quantize | RoundTrip, x: ShapedArray) -> str | None:
        return folding.refusal(request, x)

    def run(self, request: Quantize | RoundTrip, x: Array, seeds: Array | None) -> Any:
        return folding.run(request, x, seeds, native=self.native, interpret=self.interpret)
