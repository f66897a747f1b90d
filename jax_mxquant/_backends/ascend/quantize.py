"""The vendor's quantizing operators: for tiles, for one axis, and for the last two at once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jax_mxquant._backends.ascend import calls
from jax_mxquant._backends.xla.dequantize import values
from jax_mxquant._numerics import packing
from jax_mxquant._spec import operator_options as vendor
from jax_mxquant._spec.encodings import Encoding
from jax_mxquant._spec.formats import ACLNN_NUMBERS
from jax_mxquant._spec.requests import Paired, Quantize, RoundTrip
from jax_mxquant._spec.schemes import Scheme


def run(request: Quantize | RoundTrip, x: Array) -> Any:
    first = request.schemes[0]
    both = first.along(-1), first.along(-2)
    # The twin makes the very same call, and XLA keeps one of the two.
    is_twinned = isinstance(request, Quantize) and request.is_twinned and first in both
    if (is_twinned or request.schemes == both) and _takes_both(both, jax.typeof(x)):
        by_scheme = dict(zip(both, _call(both, x), strict=True))
        results = [by_scheme[scheme] for scheme in request.schemes]
    else:
        results = [_call((scheme,), x)[0] for scheme in request.schemes]
    if isinstance(request, Quantize) and request.in_pairs:
        return results
    encodings = [Encoding.of(s.format, s.blocks, x.dtype, x.shape) for s in request.schemes]
    stored = list(map(packing.compact, results, encodings))
    return stored if isinstance(request, Quantize) else values(encodings[0], stored[0], x.dtype)


def _takes_both(both: tuple[Scheme, Scheme], x: ShapedArray) -> bool:
    is_taken = x.ndim >= 2 and x.dtype != jnp.float32 and both[0].blocks.size == 32
    return is_taken and not any(refusal(scheme, x) for scheme in both)


def _scale_options(scheme: Scheme, dtype: np.dtype) -> tuple[int, float] | None:
    """The scale_alg and dst_type_max that give the scheme's scales, if any do."""
    for options, rule in vendor.scale_rules(scheme.format, scheme.blocks).items():
        if scheme._replace(scale_rule=rule).scale_threshold(dtype) == scheme.scale_threshold(dtype):
            return options
    return None


def refusal(scheme: Scheme, x: ShapedArray) -> str | None:
    format, (axes, size) = scheme.format, scheme.blocks
    tiles, length = scheme.blocks.are_tiles, x.shape[axes[0]]
    if scheme.round_mode not in vendor.round_modes(format):
        return f"the device has no round_mode {scheme.round_mode!r} for {format}"
    if scheme.blocks != vendor.TILES if tiles else size not in vendor.BLOCK_SIZES:
        return "the device takes 32x32 tiles over the last two axes, or blocks of 32, 64, ..., 1024"
    if format.packed and x.shape[-1] % 2:
        return "the device takes FP4 only with an even last axis"
    if x.dtype == jnp.float32 and (tiles or size != 32 or length < 32):
        return "the device takes float32 only in blocks of 32, along an axis of at least 32"
    options = _scale_options(scheme, x.dtype)
    if options is None:
        return f"no scale_alg of the device is scale_rule {scheme.scale_rule!r} for this call"
    if options[0] == 2 and (x.dtype == jnp.float32 or (axes[-1] != -1 and length < 32)):
        return (
            "with scale_alg=2, the device gives other scales for float32, and along an axis that "
            "is not the last and is shorter than 32"
        )
    return None


def _call(schemes: tuple[Scheme, ...], x: Array) -> list[Paired]:
    """One operator's results. The device gets rank 2 or 3, with the other axes folded."""
    scheme, first = schemes[0], schemes[-1].blocks.axes[0]
    before, (length, *after) = x.shape[:first], x.shape[first:]
    folded = x.reshape(math.prod(before), length, *([math.prod(after)] if after else []))
    target, attributes = calls.TILES if scheme.blocks.are_tiles else calls.DUAL, {}
    if len(schemes) == 1 and not scheme.blocks.are_tiles:
        target = calls.AXIS
        attributes = {"axis": np.int64(1), "block_size": np.int64(scheme.blocks.size)}
    on_device = Quantize(tuple(map(Scheme.folded, schemes)), in_pairs=True).result_types(folded)
    options = _scale_options(scheme, x.dtype)
    assert options  # `refusal` has seen to it
    outputs = calls.call(
        target,
        [jax.ShapeDtypeStruct(t.shape, jnp.uint8) for each in on_device for t in each.in_order()],
        folded,
        dst_type=np.int64(ACLNN_NUMBERS[scheme.format]),
        round_mode=scheme.round_mode,
        scale_alg=np.int64(options[0]),
        dst_type_max=np.float64(options[1]),
        **attributes,
    )
    raw = iter(outputs)
    results = [Paired(next(raw), {a: next(raw) for a in s.blocks.axes[::-1]}) for s in schemes]
    types = Quantize(schemes, in_pairs=True).result_types(x)
    return jax.tree.map(lambda raw, type: raw.reshape(type.shape).view(type.dtype), results, types)
