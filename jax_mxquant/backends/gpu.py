"""NVIDIA GPUs: brings each call to the matrix that the Mosaic GPU kernel walks, and back."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jax_mxquant import layout, noise
from jax_mxquant.scheme import Shape
from jax_mxquant.task import Form, Task

BLOCK = 32
TILE_BLOCKS = 8  # The kernel's tile is BLOCK rows of this many blocks.
_TILE_WIDTH = TILE_BLOCKS * BLOCK
_SMALL = 2**22  # elements, up to which any padding is affordable


@dataclasses.dataclass(frozen=True)
class GpuKernel:
    platforms: tuple[str, ...] = ("cuda",)
    # Its bytes have not been checked on a real GPU: see docs/backends.md.
    automatic: bool = False
    native: bool = True  # see `codec`
    interpret: Any = None

    def refusal(self, task: Task, x: ShapedArray) -> str | None:
        format, (axes, size) = task.scheme.format, task.scheme.blocks
        if jax.__version_info__ < (0, 11):
            return f"it needs jax 0.11 or newer, and this is {jax.__version__}"
        for device in jax.local_devices():
            if float(getattr(device, "compute_capability", math.inf)) < 9:
                return f"it needs a Hopper GPU or newer, and this is {device.device_kind}"
        if format.bits == 6:
            return "it writes FP8 and FP4 only"
        if size != BLOCK:
            return f"it takes block_size {BLOCK} only"
        if len(axes) == 2 and axes != (-2, -1):
            return "it takes tiles over the last two axes only"
        if axes[0] < -2 and format.packed and x.shape[-1] % 2:
            return "it takes FP4 with an odd last axis only in blocks over the last two axes"
        padded = math.prod(_padded_shape(task, _stack_shape(task, x.shape, mapped=0)))
        if padded > max(4 * x.size, _SMALL):
            return f"its tiles of {BLOCK} x {_TILE_WIDTH} would be mostly padding"
        return None

    def run(self, task: Task, x: Array, seeds: Array | None) -> list[Array]:
        from jax_mxquant.backends import gpu_tiles  # Pallas is slow to import.

        stack = _stack_shape(task, x.shape, mapped=0 if seeds is None else seeds.ndim - 1)
        batch, *_ = padded = _padded_shape(task, stack)
        matrix = _pad(x.reshape(stack), padded).reshape(batch * padded[1], -1, BLOCK)
        row_counters = [
            _pad(each.reshape(stack)[..., 0], padded[:2]).reshape(-1)
            for each in (() if seeds is None else noise.counters(seeds, x.shape))
        ]
        schemes = [scheme.folded() for scheme in task.schemes]
        fake = task.form is Form.FAKE
        outputs = gpu_tiles.quantize(
            matrix, row_counters, schemes, fake=fake, native=self.native, interpret=self.interpret
        )

        def restore(output: Array, within: Shape, shape: Shape) -> Array:
            matrices = output.reshape(batch, output.shape[0] // batch, -1)
            return lax.slice(matrices, (0, 0, 0), within).reshape(shape)

        if fake:
            return [restore(outputs[0], stack, x.shape)]
        format, results = task.scheme.format, []
        stored = [layout.stored_shape(shape, format) for shape in (stack, x.shape)]
        for asked, run, codes, scale in zip(
            task.schemes, schemes, outputs[::2], outputs[1::2], strict=True
        ):
            pairs = layout.split_axis(codes, -1, 2) if format.packed else codes
            results += [
                restore(lax.bitcast_convert_type(pairs, format.storage), *stored),
                restore(scale, run.blocks.scale_shape(stack), asked.blocks.scale_shape(x.shape)),
            ]
        return task.arrange(results, x.shape)


def _stack_shape(task: Task, shape: Shape, mapped: int) -> tuple[int, int, int]:
    """x as a stack of matrices, with blocks along their rows, their columns or both."""
    axis = task.scheme.blocks.axes[0]
    if axis < -1:
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    columns = shape[-1]
    # Short rows of whole blocks are joined, as long as no joined row spans two keys.
    if columns < _TILE_WIDTH and columns % BLOCK == math.prod(shape[mapped:]) % _TILE_WIDTH == 0:
        columns = _TILE_WIDTH
    return 1, math.prod(shape) // columns, columns


def _padded_shape(task: Task, stack: Shape) -> Shape:
    """Tiles may overlap at an edge, so only a short block or a small matrix needs padding."""
    batch, rows, columns = stack
    rows = max(rows, BLOCK) if task.scheme.blocks.axes == (-1,) else rows + -rows % BLOCK
    return batch, rows, max(columns + -columns % BLOCK, _TILE_WIDTH)


def _pad(x: Array, shape: Shape) -> Array:
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])
