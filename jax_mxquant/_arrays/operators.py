"""The two Ascend operators, with the vendor's options and scale layouts."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jax_mxquant._arrays import arguments
from jax_mxquant._arrays.arguments import Input, one_of
from jax_mxquant._primitives.quantize import quantize
from jax_mxquant._spec import operator_options as vendor
from jax_mxquant._spec.encodings import has_spare_nibble
from jax_mxquant._spec.formats import FormatLike, as_format
from jax_mxquant._spec.requests import Quantize
from jax_mxquant._spec.schemes import Blocks, Scheme


def dynamic_block_mx_quant(
    x: Input,
    dst_type: FormatLike,
    *,
    round_mode: str | None = "rint",
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    backend: str | None = None,
) -> tuple[Array, Array, Array]:
    """Quantizes 32x32 tiles over the last two axes, as `aclnnDynamicBlockMxQuant` does.

    Args:
      x: float16, bfloat16 or float32 of shape `[..., M, N]`. N must be even for FP4.
      dst_type: "e4m3fn", "e5m2", "e2m1" or "e1m2", or its dtype or aclnn number.
      round_mode: "rint", or for FP4 also "floor" or "round".
      scale_alg: 0 for the OCP rule. For E2M1, 2 rounds `max / dst_type_max` up.
      dst_type_max: 6 (0 means the same) or 7 with `scale_alg=2`, and otherwise 0.
      backend: None for the fastest that applies, or "xla", "gpu" or "ascend".

    Returns:
      `(y, scale1, scale2)`. FP8 `y` has x's shape, and FP4 `y` is uint8 `[..., M, N/2]`.
      `scale1` `[..., M, ceil(N/64), 2]` repeats the tiles' scales for each row, and `scale2`
      `[..., ceil(M/64), N, 2]` for each column. Both are float8_e8m0fnu.
    """
    x = arguments.as_input(x)
    arguments.require_rank(x.ndim, 2)
    return _tile_program(dst_type, round_mode, scale_alg, dst_type_max, backend)(x)


def dynamic_mx_quant(
    x: Input,
    dst_type: FormatLike,
    *,
    axis: int = -1,
    block_size: int = 32,
    round_mode: str | None = "rint",
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Quantizes blocks along one axis, as `aclnnDynamicMxQuant` does.

    Args:
      x: float16, bfloat16 or float32. Its last axis must be even for FP4.
      dst_type: "e4m3fn", "e5m2", "e2m1" or "e1m2", or its dtype or aclnn number.
      axis: the axis along which blocks run.
      block_size: a multiple of 32 from 32 to 1024.
      round_mode: "rint", or for FP4 also "floor" or "round".
      scale_alg: 0 for the OCP rule. For FP8, 1 rounds the scale up so that nothing saturates.
        For E2M1 in blocks of 32, 2 rounds `max / dst_type_max` up.
      dst_type_max: 6 (0 means the same) or 7 with `scale_alg=2`, and otherwise 0.
      backend: None for the fastest that applies, or "xla", "gpu" or "ascend".

    Returns:
      `(y, mxscale)`. FP8 `y` has x's shape, and FP4 `y` is uint8 with half the last axis.
      `mxscale` is float8_e8m0fnu. It has x's shape with `axis` counting pairs of blocks, and a
      new last axis of 2.
    """
    x = arguments.as_input(x)
    options = dst_type, round_mode, scale_alg, dst_type_max, backend
    return _axis_program(x.ndim, axis, block_size, *options)(x)


@arguments.remembered
def _tile_program(*options: Any) -> Callable[[Array], Any]:
    return _program(vendor.TILES, *options)


@arguments.remembered
def _axis_program(ndim: int, axis: int, block_size: int, *options: Any) -> Callable[[Array], Any]:
    if not arguments.is_integer(block_size) or block_size not in vendor.BLOCK_SIZES:
        raise ValueError(f"block_size must be a multiple of 32 from 32 to 1024; got {block_size!r}")
    return _program(Blocks((arguments.as_axis(axis, ndim),), int(block_size)), *options)


def _program(
    blocks: Blocks,
    dst_type: FormatLike,
    round_mode: str | None,
    scale_alg: int,
    dst_type_max: float,
    backend: str | None,
) -> Callable[[Array], Any]:
    """Checks the options against the vendor's manuals."""
    format = as_format(dst_type, "dst_type", vendor.DST_TYPES)
    context = f" for {format} in {'tiles' if blocks == vendor.TILES else 'blocks along one axis'}"
    round_mode = "rint" if round_mode is None else round_mode
    one_of("round_mode", round_mode, vendor.round_modes(format), context)
    rules = vendor.scale_rules(format, blocks)
    algorithms = sorted({algorithm for algorithm, _ in rules})
    one_of("scale_alg", scale_alg, algorithms, f"{context} with block_size={blocks.size}")
    maxima = sorted(maximum for algorithm, maximum in rules if algorithm == scale_alg)
    one_of("dst_type_max", dst_type_max, maxima, f" with scale_alg={scale_alg}")
    scheme = Scheme(format, blocks, rules[scale_alg, dst_type_max], round_mode)
    request, backend = Quantize((scheme,), in_pairs=True), arguments.as_backend(backend)

    def operator(x: Array) -> tuple[Array, ...]:
        if has_spare_nibble(x.shape[-1], format):
            raise ValueError(
                f"the last axis of x must be even for dst_type {format}; got shape {x.shape}"
            )
        [result] = quantize(request, backend, x)
        return result.in_order()

    return jax.jit(operator, inline=True)
