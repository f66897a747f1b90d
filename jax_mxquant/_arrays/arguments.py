"""Checks of users' arguments. Each error says what is allowed and what arrived."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, wraps
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_mxquant._backends import choice
from jax_mxquant._spec.formats import FLOAT_DTYPES, Format, FormatLike, ScaleKind, as_format
from jax_mxquant._spec.schemes import ROUND_MODES, SCALE_RULES, Blocks, Scheme, Shape

Axis: TypeAlias = int | Sequence[int]
Input: TypeAlias = ArrayLike | Sequence[Any]

_FLOAT_DTYPES = frozenset(FLOAT_DTYPES)
_T = TypeVar("_T")


def remembered(prepare: Callable[..., _T]) -> Callable[..., _T]:
    """Prepares each set of options once, so that an eager call costs little more than dispatch."""
    cached: Any = lru_cache(maxsize=1024, typed=True)(lambda _, *options: prepare(*options))

    @wraps(prepare)
    def lookup(*options: Any) -> _T:
        # (False, 1.0) equals (0, 1), and `typed` does not look inside a tuple.
        inner_types = tuple([type(i) for each in options if isinstance(each, tuple) for i in each])
        try:
            return cached(inner_types, *options)
        except TypeError:  # Options that cannot be hashed are prepared each time.
            pass
        return prepare(*options)

    return lookup


def one_of(argument: str, value: _T, allowed: Collection[_T], context: str = "") -> _T:
    if not (value is None or isinstance(value, str | Real)) or value not in allowed:
        choices = ", ".join(map(repr, allowed))
        quantity = "one of " if len(allowed) > 1 else ""
        raise ValueError(f"{argument} must be {quantity}{choices}{context}; got {value!r}")
    return value


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def as_input(x: Input, argument: str = "x") -> Array:
    if isinstance(x, Array) and x.dtype in _FLOAT_DTYPES:
        return x
    if isinstance(x, (list, tuple)):
        x = jnp.asarray(x, jnp.float32)
    elif hasattr(type(x), "__jax_array__") or (isinstance(x, np.ndarray) and x.dtype == np.float64):
        x = jnp.asarray(x)  # unwraps Flax's variables, and narrows float64 unless x64 is on
    # An MXArray has a float dtype too, but no `astype`.
    dtype = getattr(x, "dtype", None) if hasattr(x, "astype") else None
    if dtype not in _FLOAT_DTYPES:
        got = type(x).__name__ if dtype is None else dtype
        raise TypeError(f"{argument} must be an array of float16, bfloat16 or float32; got {got}")
    return x  # type: ignore[return-value]


def as_float_dtype(dtype: DTypeLike, argument: str = "dtype") -> np.dtype:
    try:
        if np.dtype(dtype) in FLOAT_DTYPES:
            return np.dtype(dtype)
    except TypeError:
        pass
    raise TypeError(f"{argument} must be float16, bfloat16 or float32; got {dtype!r}")


def as_backend(backend: str | None) -> str | None:
    return one_of("backend", backend, (None, "xla", *choice.KERNELS))


def require_rank(ndim: int, least: int, argument: str = "x") -> None:
    if ndim < least:
        raise ValueError(f"{argument} must have rank {least} or more; got rank {ndim}")


def as_axis(axis: Any, ndim: int) -> int:
    """The axis as a negative number."""
    require_rank(ndim, 1)
    if not is_integer(axis) or not -ndim <= axis < ndim:
        raise ValueError(
            f"axis must be an integer from {-ndim} to {ndim - 1} for an array of rank {ndim}; "
            f"got {axis!r}"
        )
    return int(axis) % ndim - ndim


@remembered
def as_order(ndim: int, *given: Any) -> tuple[int, ...]:
    """The arguments of a `transpose` method."""
    axes = _spread(given)
    if not axes or axes[0] is None:
        return tuple(reversed(range(ndim)))
    order = tuple(as_axis(axis, ndim) + ndim for axis in axes)
    if sorted(order) != list(range(ndim)):
        raise ValueError(f"axes must name each of the {ndim} axes once; got {axes}")
    return order


@remembered
def as_shape(old: Shape, *given: Any) -> Shape:
    """The arguments of a `reshape` method."""
    shape: list[Any] = [
        n if jax.export.is_symbolic_dim(n) else operator.index(n) for n in _spread(given)
    ]
    size = math.prod(old)
    if shape.count(-1) == 1 and (known := -math.prod(shape)) != 0:
        shape[shape.index(-1)] = size // known
    if math.prod(shape) != size or any(isinstance(n, int) and n < 0 for n in shape):
        raise ValueError(f"shape must hold the {size} values of {old}; got {_spread(given)}")
    return tuple(shape)


def _spread(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Numbers come one by one, or as one sequence."""
    is_one = len(given) == 1 and (isinstance(given[0], Sequence) or np.ndim(given[0]) > 0)
    return tuple(given[0]) if is_one else given


def as_blocks(axis: Axis, block_size: int | None, format: Format, ndim: int) -> Blocks:
    given = axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted({as_axis(each, ndim) for each in given})
    if len(given) not in (1, 2) or len(axes) != len(given):
        raise ValueError(f"axis must be one axis or a pair of different axes; got {axis!r}")
    block_size = format.block_size if block_size is None else block_size
    if not is_integer(block_size) or block_size < 1:
        raise ValueError(f"block_size must be a positive integer; got {block_size!r}")
    return Blocks(tuple(axes), int(block_size))


def as_scale_rule(scale_rule: str | None, format: Format, default: str = "floor") -> str | None:
    if format.scale is not ScaleKind.E8M0:
        return one_of("scale_rule", scale_rule, [None], f" for {format}, which has its own rule")
    return one_of("scale_rule", default if scale_rule is None else scale_rule, SCALE_RULES)


def as_weight_scale_rule(scale_rule: str | None, format: Format) -> str | None:
    """For a weight that is stored. The defaults are the rules that lose the least there."""
    return as_scale_rule(scale_rule, format, "even" if format.element.bits < 8 else "rceil")


def as_scheme(
    ndim: int,
    format: FormatLike,
    axis: Axis,
    block_size: int | None,
    scale_rule: str | None,
    round_mode: str | None,
) -> Scheme:
    """What the options of `quantize` ask for."""
    known = as_format(format)
    blocks = as_blocks(axis, block_size, known, ndim)
    return Scheme(
        known,
        blocks,
        as_scale_rule(scale_rule, known),
        one_of("round_mode", "rint" if round_mode is None else round_mode, ROUND_MODES),
        blocks.tensor_rank(ndim),
    )


def check_key(key: Any, round_mode: str) -> None:
    if round_mode != "stochastic":
        if key is not None:
            raise ValueError(f"key goes only with round_mode='stochastic'; got {round_mode=}")
        return
    if key is None:
        raise ValueError("round_mode='stochastic' needs a key from jax.random.key; got key=None")
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (key.ndim == 0 if typed else dtype == np.uint32 and key.ndim == 1):
        got = repr(key) if dtype is None else f"{dtype}{list(key.shape)}"
        raise ValueError(f"key must be a single key from jax.random.key; got {got}")
