"""Ascend 950: XLA FFI custom calls to the vendor's kernels, through the handlers in `ffi/`."""

import dataclasses
from typing import Any

from jax import Array
from jax.core import ShapedArray

from jax_mxquant._backends.ascend import machine, matmul, quantize
from jax_mxquant._backends.kernel import Multiplier, Obstacle
from jax_mxquant._compat import Target
from jax_mxquant._spec import operator_options as vendor
from jax_mxquant._spec.formats import Format
from jax_mxquant._spec.requests import Quantize, RoundTrip


@dataclasses.dataclass(frozen=True)
class AscendKernel:
    # The plugin and its client spell the platform differently. The vendor's own "npu" is not
    # here: it compiles a custom call to nothing, and the outputs would stay unwritten.
    platforms: tuple[str, ...] = ("ascend", "ASCEND")
    formats: tuple[Format, ...] = vendor.DST_TYPES
    automatic: bool = True
    multiplier: Multiplier = dataclasses.field(default_factory=matmul.QuantMatmul)
    handlers: str = "jax_mxquant_ascend"  # the module whose `library` has them

    def obstacle(self, target: Target) -> Obstacle | None:
        return machine.obstacle(self.platforms, self.handlers)

    def refusal(self, request: Quantize | RoundTrip, x: ShapedArray) -> str | None:
        return next(filter(None, (quantize.refusal(each, x) for each in request.schemes)), None)

    def run(self, request: Quantize | RoundTrip, x: Array, seeds: Array | None) -> Any:
        return quantize.run(request, x)
