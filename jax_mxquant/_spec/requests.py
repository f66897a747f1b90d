"""What a primitive asks of a backend. Each request names its primitive, and types its results."""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jax_mxquant._spec import encodings
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.schemes import Scheme


class Request(Protocol):
    @property
    def name(self) -> str: ...

    def result_types(self, *operands: Any) -> Any:
        """A tree of shapes and dtypes, given the operands or their types."""


class Paired(NamedTuple):
    """An operator's results: elements, and for each blocked axis, scales in pairs along it."""

    data: Any
    scales: dict[int, Any]

    def in_order(self) -> tuple[Any, ...]:
        """As the operators return them: `y` and `mxscale`, or `y`, `scale1` and `scale2`."""
        return self.data, *(self.scales[axis] for axis in sorted(self.scales, reverse=True))


@dataclasses.dataclass(frozen=True)
class Quantize:
    """Quantizes x once for each scheme. The operands are x, and the seeds of `noise` or None.

    The schemes differ in their axes alone. The result has a `Stored` for each of them, or where
    scales lie `in_pairs`, a `Paired`.
    """

    schemes: tuple[Scheme, ...]
    in_pairs: bool = False
    # Another request asks the same of x along the other of its last two axes.
    is_twinned: bool = False

    @property
    def name(self) -> str:
        if not self.in_pairs:
            return "mx_quantize" if len(self.schemes) == 1 else "mx_quantize_dual"
        return "dynamic_block_mx_quant" if self.schemes[0].blocks.are_tiles else "dynamic_mx_quant"

    def result_types(self, x: Any, seeds: Any = None) -> list[Any]:
        return [self._result_type(x, scheme) for scheme in self.schemes]

    def _result_type(self, x: Any, scheme: Scheme) -> Stored | Paired:
        format, blocks = scheme.format, scheme.blocks
        stored = encodings.stored_types(x.shape, format, blocks)
        if not self.in_pairs:
            return stored
        shapes = {axis: encodings.paired_shape(x.shape, blocks.size, axis) for axis in blocks.axes}
        dtype = format.scale.dtype
        return Paired(stored.data, {a: jax.ShapeDtypeStruct(s, dtype) for a, s in shapes.items()})

    def granule(self, axis: int) -> int:
        """Pieces cut along this negative axis at multiples of this can be quantized apart."""
        blocks = [each.blocks.granule(axis, 2 if self.in_pairs else 1) for each in self.schemes]
        return math.lcm(*blocks, 2 if axis == -1 and self.schemes[0].format.packed else 1)


@dataclasses.dataclass(frozen=True)
class RoundTrip:
    """The values that x has after quantizing. The operands are those of `Quantize`."""

    scheme: Scheme
    name = "mx_fake_quantize"

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return (self.scheme,)

    def result_types(self, x: Any, seeds: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    def granule(self, axis: int) -> int:
        return self.scheme.blocks.granule(axis)


@dataclasses.dataclass(frozen=True)
class Dequantize:
    """The values of one `Stored` operand."""

    encoding: Encoding
    dtype: np.dtype
    name = "mx_dequantize"

    def result_types(self, stored: Stored) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.encoding.shape(stored.data), self.dtype)
