"""Chooses the convention in which an MX array is saved, and splits it into that one's tensors."""

import math
from typing import Any

import numpy as np

from jax_mxquant._arrays import array
from jax_mxquant._arrays.array import MXArray
from jax_mxquant.checkpoint import _conventions, _packings, _tensor_scales
from jax_mxquant.checkpoint._conventions import Convention, Evidence
from jax_mxquant.checkpoint._descriptions import Description, Marks
from jax_mxquant.checkpoint._files import Type
from jax_mxquant.checkpoint._loaded import Checkpoint
from jax_mxquant.checkpoint._pairing import Weight


def choose(name: str, tensors: Checkpoint, layout: str | None, marks: Marks) -> Weight:
    q, remembered = tensors[name], tensors.convention(name)
    if remembered and layout is None:
        # Without its mark, a weight's order of bytes would be misread.
        is_marked = remembered.evidence is Evidence.MARK
        said = marks.describe(name) if is_marked else Description(q.format, q.block_size)
        convention = said.applied_to(remembered)
        if convention and _holds(convention, q):
            return Weight(name, convention, q.shape, said if is_marked else Description())
    return Weight(name, _new(name, q, layout), q.shape)


def _holds(convention: Convention, q: MXArray) -> bool:
    encoding = array.checked(q)[1]
    if (encoding.format, encoding.blocks) != (convention.format, convention.blocks):
        return False
    lacks_tensor_scale = encoding.format.has_tensor_scale and not convention.tensor_scale
    return convention.holds(q.shape) and not (lacks_tensor_scale and (_lines(q) != 1).any())


def _new(name: str, q: MXArray, layout: str | None) -> Convention:
    is_weight = _conventions.is_layer_weight(name)
    # A stack of MXFP4 experts has a layout of its own.
    is_linear = is_weight and (q.ndim == 2 or (q.ndim > 2 and q.format != "e2m1"))
    if layout is None:
        layout = "compressed-tensors" if is_linear else "gpt-oss"
    choices = [each for each in _conventions.CONVENTIONS if each.writer == layout]
    convention = next((each for each in choices if each.format.name == q.format), None)
    if convention is None:
        allowed = " or ".join(sorted({each.format.name for each in choices}))
    elif not _holds(convention, q):
        allowed = f"whole blocks of {convention.blocks.size} along the last axis"
    elif not convention.any_name and not is_linear:
        allowed = "matrices named LAYER.weight"
    else:
        return convention
    raise ValueError(f"tensor {name!r}: the {layout} layout holds only {allowed}; got {q!r}")


def _lines(q: MXArray) -> np.ndarray:
    """The tensor scale of each row, with a line for each matrix."""
    lines = np.asarray(array.checked(q)[0].tensor_scale)
    return lines.reshape(math.prod(q.shape[:-2]), math.prod(q.shape[-2:-1]))


def tensor_scales(name: str, q: MXArray) -> np.ndarray:
    """One for each matrix."""
    lines = _lines(q)
    if (lines.view(np.uint32) != lines.view(np.uint32)[:, :1]).any():
        raise ValueError(
            f"tensor {name!r}: a file holds one tensor scale for each matrix, but the rows of "
            f"{q!r} were quantized apart. Save them under names of their own"
        )
    return lines[:, 0] if lines.shape[1] else np.ones(len(lines), np.float32)


def split(weight: Weight, origin: Checkpoint) -> dict[str, tuple[Type, Any]]:
    """The type of each stored tensor, and an array with its bytes."""
    q, convention = origin[weight.name], weight.convention
    usual = convention.types(q.shape)
    types = usual
    if (row := origin.convention(weight.name)) and row.key == convention.key:
        types = [origin.stored_type(p) or type for p, type in zip(weight.parts, usual, strict=True)]
    if convention.shape(*types) != q.shape:  # It has changed since it was loaded.
        types = usual
    data, scale, _ = array.checked(q)[0]
    if convention.packed_as:
        data = convention.packed_as.encode(np.asarray(data))
    if convention.swizzle:
        scale = _packings.swizzle(np.asarray(scale).reshape(convention.swizzled_as(q.shape)))
    values = [data, scale]
    if convention.tensor_scale:
        scales = tensor_scales(weight.name, q)
        if math.prod(types[2].shape) == 1 and len(np.unique(scales)) == 1:
            scales = scales[:1]
        elif math.prod(types[2].shape) != len(scales):
            types[2] = usual[2]
        divisors = origin.divisors(weight.name)
        values.append(_tensor_scales.restore(scales, divisors) if convention.divides else scales)
    return dict(zip(weight.parts, zip(types, values, strict=True), strict=True))
