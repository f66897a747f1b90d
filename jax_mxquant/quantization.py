"""The array API: to MX and back, in any format, block shape, scale rule and rounding."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_mxquant import arguments, array, primitives
from jax_mxquant.arguments import Axis, Input
from jax_mxquant.array import Encoding, MXArray
from jax_mxquant.formats import FormatLike
from jax_mxquant.task import Form, Task


def quantize(
    x: Input,
    format: FormatLike,
    *,
    axis: Axis = -1,
    block_size: int = 32,
    scale_rule: str = "floor",
    round_mode: str | None = "rint",
    key: Array | None = None,
    backend: str | None = None,
) -> MXArray:
    """Quantizes x to an MX format.

    Args:
      x: float16, bfloat16 or float32, of any shape with at least one axis.
      format: "e4m3fn", "e5m2", "e2m3", "e3m2", "e2m1" or "e1m2", or its dtype or aclnn number.
      axis: the axis along which blocks run, or a pair of axes for square tiles.
      block_size: the length of a block, or the side of a tile. The last block may be short.
      scale_rule: "floor" (the OCP rule), "rceil" (nothing saturates), "ceil" or "even".
      round_mode: "rint" (nearest, ties to even), "round" (ties away from zero), "floor" or
        "stochastic".
      key: a key from `jax.random.key`, for "stochastic" only.
      backend: None for the fastest that applies, or "xla", "gpu" or "ascend".
    """
    return _call(Form.STORED, x, key, format, axis, block_size, scale_rule, round_mode, backend)


def fake_quantize(
    x: Input,
    format: FormatLike,
    *,
    axis: Axis = -1,
    block_size: int = 32,
    scale_rule: str = "floor",
    round_mode: str | None = "rint",
    key: Array | None = None,
    backend: str | None = None,
) -> Array:
    """`dequantize(quantize(x, ...))`, fused, with the straight-through (identity) gradient."""
    return _call(Form.FAKE, x, key, format, axis, block_size, scale_rule, round_mode, backend)


def quantize_dual(
    x: Input,
    format: FormatLike,
    *,
    block_size: int = 32,
    scale_rule: str = "floor",
    round_mode: str | None = "rint",
    key: Array | None = None,
    backend: str | None = None,
) -> tuple[MXArray, MXArray]:
    """`quantize` along axis -1 and along axis -2. The GPU kernel reads x once for both."""
    return _call(Form.DUAL, x, key, format, (-2, -1), block_size, scale_rule, round_mode, backend)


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
    return _dequantizer(None if dtype is None else arguments.as_float_dtype(dtype))(q)


def _call(form: Form, x: Input, key: Array | None, *options: Any) -> Any:
    x = arguments.as_input(x)
    program, round_mode = _prepare(form, x.ndim, *options)
    arguments.check_key(key, round_mode)
    return program(x, key)


@arguments.remembered
def _prepare(form: Form, ndim: int, *options: Any) -> tuple[Callable[..., Any], str]:
    task, backend = arguments.as_task(form, ndim, *options)
    return _quantizer(task, backend), task.scheme.round_mode


@cache
def _quantizer(task: Task, backend: str | None) -> Callable[..., Any]:
    def quantize(x: Array, key: Array | None) -> Any:
        results = primitives.quantize(task, x, key, backend)
        if task.form is Form.FAKE:
            return results[0]
        arrays = tuple(
            array.assemble(data, scale, Encoding.of(scheme.format, scheme.blocks, x.dtype, x.shape))
            for scheme, data, scale in zip(task.schemes, results[::2], results[1::2], strict=True)
        )
        return arrays if task.form is Form.DUAL else arrays[0]

    return jax.jit(quantize, inline=True)


@cache
def _dequantizer(dtype: np.dtype | None) -> Callable[[MXArray], Array]:
    def dequantize(q: MXArray) -> Array:
        data, scale, (format, blocks, default, *_) = array.parts(q)
        result_dtype = default if dtype is None else dtype
        return primitives.dequantize(data, scale, format, blocks, q.shape[-1], result_dtype)

    return jax.jit(dequantize, inline=True)
