"""The formats: each is a kind of element under a kind of scale."""

import contextlib
import enum
import math
from numbers import Integral
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

FormatLike: TypeAlias = str | int | DTypeLike

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))


class ElementKind(enum.Enum):
    FLOAT = "a sign bit, an exponent and a mantissa, with subnormals"
    INTEGER = "two's complement"


class Element(NamedTuple):
    """A grid of values, and how they are coded.

    An integer's grid is that of a float whose only normal binade starts at 2^min_exponent.
    """

    bits: int
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    largest: float
    storage: np.dtype = np.dtype(np.uint8)
    kind: ElementKind = ElementKind.FLOAT
    has_infinity: bool = False

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @property
    def largest_code(self) -> int:
        """Any codes above this one are infinity and NaN."""
        steps = int(self.largest * 2.0 ** (self.mantissa_bits - self.max_exponent))
        return steps + (self.max_exponent - self.min_exponent << self.mantissa_bits)

    @property
    def has_nan(self) -> bool:
        return self.largest_code < 2 ** (self.bits - 1) - 1


class ScaleKind(enum.Enum):
    """The values name the dtype of a block's scale."""

    E8M0 = "float8_e8m0fnu"  # a power of two, which a scale rule chooses
    E4M3 = "float8_e4m3fn"  # times a float32 tensor scale

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.value)


class Format(NamedTuple):
    name: str
    element: Element
    scale: ScaleKind = ScaleKind.E8M0
    block_size: int = 32  # the default

    @property
    def packed(self) -> bool:
        """Whether two elements share a byte."""
        return self.element.bits == 4

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale is ScaleKind.E4M3

    def __repr__(self) -> str:
        return self.name


E4M3FN = Format("e4m3fn", Element(8, 3, -6, 448.0, np.dtype(jnp.float8_e4m3fn)))
E5M2 = Format("e5m2", Element(8, 2, -14, 57344.0, np.dtype(jnp.float8_e5m2), has_infinity=True))
E2M3 = Format("e2m3", Element(6, 3, 0, 7.5))
E3M2 = Format("e3m2", Element(6, 2, -2, 28.0))
E2M1 = Format("e2m1", Element(4, 1, 0, 6.0))
E1M2 = Format("e1m2", Element(4, 2, 0, 1.75))
MXINT8 = Format("mxint8", Element(8, 6, 0, 127 / 64, np.dtype(np.int8), ElementKind.INTEGER))
NVFP4 = Format("nvfp4", E2M1.element, ScaleKind.E4M3, block_size=16)

FORMATS = (E4M3FN, E5M2, E2M3, E3M2, E2M1, E1M2, MXINT8, NVFP4)
ACLNN_NUMBERS = {E4M3FN: 36, E5M2: 35, E2M1: 40, E1M2: 41}  # the vendor's aclDataType

_SPELLINGS: dict[str | int, Format] = {
    "mxfp8": E4M3FN,
    "mxfp4": E2M1,
    "int8": MXINT8,
    **{number: format for format, number in ACLNN_NUMBERS.items()},
    **{format.name: format for format in FORMATS},
    **{f"float8_{format.name}": format for format in (E4M3FN, E5M2)},
    # JAX's names for the narrow formats end in "fn".
    **{
        f"float{format.element.bits}_{format.name}{ending}": format
        for format in (E2M3, E3M2, E2M1, E1M2)
        for ending in ("", "fn")
    },
}


def as_format(
    value: FormatLike, argument: str = "format", allowed: tuple[Format, ...] = FORMATS
) -> Format:
    """Looks a format up by its name, its JAX dtype or its aclnn number."""
    format = None
    if isinstance(value, str):
        format = _SPELLINGS.get(value.lower())
    elif isinstance(value, Integral):
        format = _SPELLINGS.get(int(value))
    elif isinstance(value, type | np.dtype):
        with contextlib.suppress(TypeError):  # Not every type is a dtype.
            format = _SPELLINGS.get(np.dtype(value).name)
    if format not in allowed:
        names = ", ".join(repr(format.name) for format in allowed)
        raise ValueError(
            f"{argument} must be one of {names}, or its dtype or aclnn number; got {value!r}"
        )
    return format
