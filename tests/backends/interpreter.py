"""The GPU kernel as a backend for the CPU, in Mosaic GPU's interpreter."""

import dataclasses
import functools

import jax
import numpy as np

from jax_mxquant._backends.gpu import GpuKernel
from jax_mxquant._backends.tensor_cores import TensorCores


@dataclasses.dataclass(frozen=True)
class Interpreter(GpuKernel):
    platforms: tuple[str, ...] = ("cpu",)
    multiplier: TensorCores = dataclasses.field(
        default_factory=lambda: TensorCores(automatic=False)
    )
    native: bool = False  # The interpreter computes on the CPU, which flushes subnormals.

    def run(self, request, x, seeds):
        # The interpreter has ordered effects, which a lowering rule may not bring in. So it runs
        # as a program of its own, in a callback.
        types = request.result_types(x)
        return jax.pure_callback(
            functools.partial(interpret, request, self.native), types, x, seeds
        )


def interpret(request, native, x, seeds=None):
    return jax.tree.map(np.asarray, _program(request, native)(x, seeds))


@functools.cache
def _program(request, native):
    from jax.experimental.pallas import mosaic_gpu

    kernel = GpuKernel(native=native, interpret=mosaic_gpu.InterpretGPUParams())
    return jax.jit(functools.partial(kernel.run, request))
