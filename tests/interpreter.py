"""The GPU kernel as a backend for the CPU, in Mosaic GPU's interpreter."""

import dataclasses
import functools

import jax
import numpy as np

from jax_mxquant.backends.gpu import GpuKernel


@dataclasses.dataclass(frozen=True)
class Interpreter(GpuKernel):
    platforms: tuple[str, ...] = ("cpu",)
    native: bool = False  # The interpreter computes on the CPU, which flushes subnormals.

    def run(self, task, x, seeds):
        # The interpreter has ordered effects, which a lowering rule may not bring in. So it runs
        # as a program of its own, in a callback.
        types = [jax.ShapeDtypeStruct(*each) for each in task.result_types(x.shape, x.dtype)]
        return jax.pure_callback(functools.partial(interpret, task, self.native), types, x, seeds)


def interpret(task, native, x, seeds=None):
    return [np.asarray(result) for result in _program(task, native)(x, seeds)]


@functools.cache
def _program(task, native):
    from jax.experimental.pallas import mosaic_gpu

    kernel = GpuKernel(native=native, interpret=mosaic_gpu.InterpretGPUParams())
    return jax.jit(functools.partial(kernel.run, task))
