"""The array API: to MX and back, in any format, block shape, scale rule and rounding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from jax_mxquant._arrays import arguments, array
from jax_mxquant._arrays.arguments import Axis, Input
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._primitives import quantize as primitives
from jax_mxquant._spec.encodings import Encoding
from jax_mxquant._spec.formats import FormatLike
from jax_mxquant._spec.requests import Quantize, RoundTrip
from jax_mxquant._spec.schemes import Scheme


def quantize(
    x: Input,
    format: FormatLike,
    *,
    axis: Axis = -1,
    block_size: int | None = None,
    scale_rule: str | None = None,
    round_mode: str | None = "rint",
    key: Array | None = None,
    backend: str | None = None,
) -> MXArray:
    """Quantizes x to an MX format.

    Args:
      x: float16, bfloat16 or float32, of any shape with at least one axis.
      format: "e4m3fn", "e5m2", "e2m3", "e3m2", "e2m1", "e1m2", "mxint8" or "nvfp4", or its
        dtype or aclnn number.
      axis: the axis along which blocks run, or a pair of axes for square tiles.
      block_size: the length of a block, or the side of a tile. The last block may be short.
        The default is 32, and for NVFP4 16.
      scale_rule: "floor" (the OCP rule, and the default), "rceil" (nothing saturates), "ceil" or
        "even". NVFP4 has a rule of its own, and takes none.
      round_mode: "rint" (nearest, ties to even), "round" (ties away from zero), "floor" or
        "stochastic".
      key: a key from `jax.random.key`, for "stochastic" only.
      backend: None for the fastest that applies, or "xla", "gpu" or "ascend".
    """
    return call(_quantize, x, key, format, axis, block_size, scale_rule, round_mode, backend)


def fake_quantize(
    x: Input,
    format: FormatLike,
    *,
    axis: Axis = -1,
    block_size: int | None = None,
    scale_rule: str | None = None,
    round_mode: str | None = "rint",
    key: Array | None = None,
    backend: str | None = None,
) -> Array:
    """`dequantize(quantize(x, ...))`, fused, with the straight-through (identity) gradient."""
    return call(_fake_quantize, x, key, format, axis, block_size, scale_rule, round_mode, backend)


def quantize_dual(
    x: Input,
    format: FormatLike,
    *,
    block_size: int | None = None,
    scale_rule: str | None = None,
    round_mode: str | None = "rint",
    key: Array | None = None,
    backend: str | None = None,
) -> tuple[MXArray, MXArray]:
    """`quantize` along axis -1 and along axis -2. The GPU kernel reads x once for both."""
    return call(_quantize_dual, x, key, format, -1, block_size, scale_rule, round_mode, backend)


def dequantize(q: MXArray, dtype: DTypeLike | None = None) -> Array:
    """The values of q, rounded once to `dtype`. Finite values never come back infinite.

    Args:
      q: the quantized array.
      dtype: float16, bfloat16 or float32. The default is the dtype that went in.
    """
    if not isinstance(q, MXArray):
        raise TypeError(
            f"q must be an MXArray; got {type(q).__name__}. "
            "MXArray.from_ascend makes one from an operator's output."
        )
    return _dequantizer(dtype)(q)


def call(
    compute: Callable[..., Any], x: Input, key: Array | None, format: Any, axis: Any, *options: Any
) -> Any:
    """Checks the arguments of `quantize`, and runs `compute(scheme, backend, x, key)`."""
    x, axis = arguments.as_input(x), tuple(axis) if isinstance(axis, list) else axis
    program, round_mode = _program(compute, x.ndim, format, axis, *options)
    arguments.check_key(key, round_mode)
    return program(x, key)


@arguments.remembered
def _program(compute: Callable[..., Any], *options: Any) -> tuple[Callable[..., Any], str]:
    scheme, backend = arguments.as_scheme(*options[:-1]), arguments.as_backend(options[-1])
    return jax.jit(partial(compute, scheme, backend), inline=True), scheme.round_mode


def _arrays(request: Quantize, backend: str | None, x: Array, key: Array | None) -> list[MXArray]:
    results = primitives.quantize(request, backend, x, key)
    return [
        array.assemble(stored, Encoding.of(scheme.format, scheme.blocks, x.dtype, x.shape))
        for scheme, stored in zip(request.schemes, results, strict=True)
    ]


def _quantize(scheme: Scheme, *others: Any) -> MXArray:
    return _arrays(Quantize((scheme,)), *others)[0]


def _quantize_dual(scheme: Scheme, backend: str | None, x: Array, key: Array | None) -> Any:
    arguments.require_rank(x.ndim, 2)
    return tuple(_arrays(Quantize((scheme, scheme.along(-2))), backend, x, key))


def _fake_quantize(scheme: Scheme, *others: Any) -> Array:
    return primitives.quantize(RoundTrip(scheme), *others)


@arguments.remembered
def _dequantizer(dtype: DTypeLike | None) -> Callable[[MXArray], Array]:
    result_dtype = None if dtype is None else arguments.as_float_dtype(dtype)

    def dequantize(q: MXArray) -> Array:
        stored, encoding = array.checked(q)
        return primitives.dequantize(encoding, stored, result_dtype)

    return jax.jit(dequantize, inline=True)
