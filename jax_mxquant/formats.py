"""The element formats, as data."""

import contextlib
import math
from numbers import Integral
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

FormatLike: TypeAlias = str | int | DTypeLike

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
NAN_SCALE = 255


class Format(NamedTuple):
    """A sign bit, then an exponent and a mantissa, with subnormals."""

    name: str
    bits: int
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    largest: float
    storage: np.dtype = np.dtype(np.uint8)
    aclnn: int | None = None  # the vendor's aclDataType
    has_infinity: bool = False

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @property
    def packed(self) -> bool:
        """Whether two elements share a byte."""
        return self.bits == 4

    def __repr__(self) -> str:
        return self.name


E4M3FN = Format("e4m3fn", 8, 3, -6, 448.0, np.dtype(jnp.float8_e4m3fn), aclnn=36)
E5M2 = Format("e5m2", 8, 2, -14, 57344.0, np.dtype(jnp.float8_e5m2), aclnn=35, has_infinity=True)
E2M3 = Format("e2m3", 6, 3, 0, 7.5)
E3M2 = Format("e3m2", 6, 2, -2, 28.0)
E2M1 = Format("e2m1", 4, 1, 0, 6.0, aclnn=40)
E1M2 = Format("e1m2", 4, 2, 0, 1.75, aclnn=41)

FORMATS = (E4M3FN, E5M2, E2M3, E3M2, E2M1, E1M2)

_SPELLINGS: dict[str | int, Format] = {
    "mxfp8": E4M3FN,
    "mxfp4": E2M1,
    **{format.aclnn: format for format in FORMATS if format.aclnn},
    **{format.name: format for format in FORMATS},
    **{f"float{format.bits}_{format.name}": format for format in FORMATS},
    # JAX's names for the narrow formats end in "fn".
    **{f"float{format.bits}_{format.name}fn": format for format in FORMATS if format.bits < 8},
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
