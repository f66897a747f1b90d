"""Ascend 950: one XLA FFI custom call to the vendor's kernel, through the handler in `ffi/`."""

import dataclasses
import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.backend import backends as live_backends

from jax_mxquant._backends.xla.dequantize import values
from jax_mxquant._numerics import packing
from jax_mxquant._spec import operator_options as vendor
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.formats import ACLNN_NUMBERS, Format
from jax_mxquant._spec.requests import Paired, Quantize, RoundTrip
from jax_mxquant._spec.schemes import Scheme

TARGET = "jax_mxquant_aclnn"
_TILING_WORKSPACE = 16 * 2**20


@dataclasses.dataclass(frozen=True)
class AscendKernel:
    # The plugin and its client spell the platform differently. The vendor's own "npu" is not
    # here: it compiles a custom call to nothing, and the outputs would stay unwritten.
    platforms: tuple[str, ...] = ("ascend", "ASCEND")
    requests: tuple[type, ...] = (Quantize, RoundTrip)
    formats: tuple[Format, ...] = vendor.DST_TYPES
    automatic: bool = True
    binding: str = "MxQuantOnStream"

    def obstacle(self, target: Any) -> None:
        return None

    def refusal(self, request: Quantize | RoundTrip, x: ShapedArray) -> str | None:
        return next(filter(None, (_refusal(scheme, x) for scheme in request.schemes)), None)

    def run(self, request: Quantize | RoundTrip, x: Array, seeds: Array | None) -> Any:
        _register(self)
        if isinstance(request, RoundTrip):
            encoding = Encoding.of(request.scheme.format, request.scheme.blocks, x.dtype, x.shape)
            return values(encoding, _stored(request.scheme, x), x.dtype)
        return [(_call if request.in_pairs else _stored)(scheme, x) for scheme in request.schemes]


def _stored(scheme: Scheme, x: Array) -> Stored:
    data, scales = _call(scheme, x)
    return Stored(data, packing.from_paired(scales[scheme.blocks.axes[-1]], scheme.blocks, x.shape))


def _scale_options(scheme: Scheme, dtype: np.dtype) -> tuple[int, float] | None:
    """The scale_alg and dst_type_max that give the scheme's scales, if any do."""
    for options, rule in vendor.scale_rules(scheme.format, scheme.blocks).items():
        if scheme._replace(scale_rule=rule).scale_threshold(dtype) == scheme.scale_threshold(dtype):
            return options
    return None


def _refusal(scheme: Scheme, x: ShapedArray) -> str | None:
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


def _call(scheme: Scheme, x: Array) -> Paired:
    """The operator's results. The device gets rank 2 or 3, with the other axes folded."""
    axes = scheme.blocks.axes
    before, (length, *after) = x.shape[: axes[0]], x.shape[axes[0] :]
    folded = x.reshape(math.prod(before), length, *([math.prod(after)] if after else []))
    [on_device] = Quantize((scheme.folded(),), in_pairs=True).result_types(folded)
    # All results are bytes, since a plugin may not know the FP8, FP4 and E8M0 types.
    y, *scales = (jax.ShapeDtypeStruct(each.shape, jnp.uint8) for each in on_device.in_order())
    # The general kernel for one axis also stages its scales in the workspace.
    reserved = _TILING_WORKSPACE + scales[0].size + -scales[0].size % 512
    workspace = jax.ShapeDtypeStruct((reserved,), jnp.uint8)
    options = _scale_options(scheme, x.dtype)
    assert options  # `refusal` has seen to it
    request = Quantize((scheme,), in_pairs=True)
    data, _, *paired = jax.ffi.ffi_call(TARGET, [y, workspace, *scales])(
        folded,
        operation=request.name,
        axis=np.int64(1),
        block_size=np.int64(scheme.blocks.size),
        dst_type=np.int64(ACLNN_NUMBERS[scheme.format]),
        round_mode=scheme.round_mode,
        scale_alg=np.int64(options[0]),
        dst_type_max=np.float64(options[1]),
    )
    results = Paired(data, dict(zip(axes[::-1], paired, strict=True)))
    [types] = request.result_types(x)
    return jax.tree.map(lambda raw, type: raw.reshape(type.shape).view(type.dtype), results, types)


@functools.cache
def _register(kernel: AscendKernel) -> None:
    """Runs at the first lowering, so that a handler cannot break the start of a backend."""
    if not any(client.platform in kernel.platforms for client in live_backends().values()):
        return  # The program is only being lowered for another machine.
    try:
        library = importlib.import_module("jax_mxquant_ascend").library
    except ModuleNotFoundError as error:
        raise RuntimeError(
            "the Ascend handler is not installed. Run `pip install ./ffi` in a checkout of "
            'jax_mxquant, or pass backend="xla" to use pure JAX.'
        ) from error
    handler = jax.ffi.pycapsule(getattr(library, kernel.binding))
    for platform in kernel.platforms:
        jax.ffi.register_ffi_target(TARGET, handler, platform=platform)
