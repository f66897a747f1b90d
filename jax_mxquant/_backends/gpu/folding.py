"""NVIDIA GPUs: brings each call to the matrix that the Mosaic GPU kernel walks, and back."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jax_mxquant import _compat
from jax_mxquant._backends.gpu.geometry import BLOCK, TILE_WIDTH
from jax_mxquant._backends.kernel import Multiplier, Obstacle
from jax_mxquant._backends.tensor_cores import TensorCores
from jax_mxquant._compat import Target
from jax_mxquant._numerics import axes, noise, packing
from jax_mxquant._spec.encodings import Stored, packed_shape
from jax_mxquant._spec.formats import E1M2, E2M1, E4M3FN, E5M2, Format
from jax_mxquant._spec.requests import Quantize, RoundTrip
from jax_mxquant._spec.schemes import Scheme, Shape

_SMALL = 2**22  # elements, up to which any padding is affordable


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
        format, blocks = request.schemes[0].format, request.schemes[0].blocks
        if blocks.size != BLOCK:
            return f"it takes block_size {BLOCK} only"
        if blocks.are_tiles and blocks.axes != (-2, -1):
            return "it takes tiles over the last two axes only"
        first = _first_axis(request.schemes)
        if first < -2 and format.packed and x.shape[-1] % 2:
            return "it takes FP4 with an odd last axis only in blocks over the last two axes"
        padded = math.prod(_padded_shape(first, _stack_shape(first, x.shape, mapped=0)))
        if padded > max(4 * x.size, _SMALL):
            return f"its tiles of {BLOCK} x {TILE_WIDTH} would be mostly padding"
        return None

    def run(self, request: Quantize | RoundTrip, x: Array, seeds: Array | None) -> Any:
        from jax_mxquant._backends.gpu import tiles  # Pallas is slow to import.

        first = _first_axis(request.schemes)
        stack = _stack_shape(first, x.shape, mapped=0 if seeds is None else seeds.ndim - 1)
        batch, *_ = padded = _padded_shape(first, stack)
        matrix = _pad(x.reshape(stack), padded).reshape(batch * padded[1], -1, BLOCK)
        row_counters = [
            _pad(each.reshape(stack)[..., 0], padded[:2]).reshape(-1)
            for each in (() if seeds is None else noise.counters(seeds, x.shape))
        ]
        schemes = [scheme.folded() for scheme in request.schemes]
        fake = isinstance(request, RoundTrip)
        outputs = tiles.quantize(
            matrix, row_counters, schemes, fake=fake, native=self.native, interpret=self.interpret
        )

        def restore(output: Array, within: Shape, shape: Shape) -> Array:
            matrices = output.reshape(batch, output.shape[0] // batch, -1)
            return lax.slice(matrices, (0, 0, 0), within).reshape(shape)

        def restore_stored(scheme: Scheme, output: Stored) -> Stored:
            format, folded = scheme.format, scheme.folded().blocks
            pairs = axes.split(output.data, -1, 2) if format.packed else output.data
            data = lax.bitcast_convert_type(pairs, format.element.storage)
            return Stored(
                restore(data, packed_shape(stack, format), packed_shape(x.shape, format)),
                restore(
                    output.scale, folded.scale_shape(stack), scheme.blocks.scale_shape(x.shape)
                ),
            )

        if isinstance(request, RoundTrip):
            return restore(outputs, stack, x.shape)
        return packing.arrange(
            request, list(map(restore_stored, request.schemes, outputs)), x.shape
        )


def _first_axis(schemes: tuple[Scheme, ...]) -> int:
    """The first along which any blocks run."""
    return min(scheme.blocks.axes[0] for scheme in schemes)


def _stack_shape(axis: int, shape: Shape, mapped: int) -> tuple[int, int, int]:
    """x as a stack of matrices, with blocks along their rows, their columns or both."""
    if axis < -1:
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    columns = shape[-1]
    # Short rows of whole blocks are joined, as long as no joined row spans two keys.
    if columns < TILE_WIDTH and columns % BLOCK == math.prod(shape[mapped:]) % TILE_WIDTH == 0:
        columns = TILE_WIDTH
    return 1, math.prod(shape) // columns, columns


def _padded_shape(axis: int, stack: Shape) -> Shape:
    """Tiles may overlap at an edge, so only a short block or a small matrix needs padding."""
    batch, rows, columns = stack
    rows = max(rows, BLOCK) if axis == -1 else rows + -rows % BLOCK
    return batch, rows, max(columns + -columns % BLOCK, TILE_WIDTH)


def _pad(x: Array, shape: Shape) -> Array:
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])
