"""The leaves of an `MXArray`: made from what users pass, and checked against each other."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant._primitives.rules import no_derivative
from jax_mxquant._spec.encodings import Encoding, Stored, stored_types
from jax_mxquant._spec.formats import Format
from jax_mxquant._spec.schemes import Blocks


def check(stored: Stored, encoding: Encoding) -> None:
    """Any `jax.tree.map`, and mapping over a blocked axis, can make leaves that do not fit."""
    format, blocks, data = encoding.format, encoding.blocks, stored.data
    dtypes = [getattr(leaf, "dtype", type(leaf)) for leaf in stored]
    if dtypes[:2] != [format.element.storage, np.uint8]:
        raise TypeError(
            f"the leaves of an {format} MXArray must be {format.element.storage} data and uint8 "
            f"scale bytes; got {dtypes[0]} and {dtypes[1]}"
        )
    if format.has_tensor_scale and dtypes[2] != np.float32:
        raise TypeError(f"the tensor_scale of an {format} MXArray must be float32; got {dtypes[2]}")
    if data.ndim < -blocks.axes[0]:
        raise ValueError(
            f"data must have rank {-blocks.axes[0]} or more for {blocks}; got shape {data.shape}. "
            "Map or scan only over the axes before the blocked ones."
        )
    shape = encoding.shape(data)
    for name, leaf, type_ in zip(
        Stored._fields, stored, stored_types(shape, format, blocks), strict=True
    ):
        if type_ is not None and leaf.shape != type_.shape:
            raise ValueError(
                f"{name} must have shape {type_.shape} for {format} of shape {shape} in {blocks}; "
                f"got {leaf.shape}"
            )
    if encoding != encoding._replace(remainders=blocks.remainders(shape)):
        raise ValueError(
            f"the leaves of this {format} array of shape {shape} in {blocks} were cut or joined "
            "along an axis whose last block is short, so elements no longer lie under their own "
            "scales. Dequantize first."
        )


def as_bytes(data_argument: str, data: Any, scale: Any, format: Format) -> tuple[Array, Array]:
    """The leaves for elements and scales, each given in its own dtype or as bytes."""
    storage = format.element.storage
    return (
        _as_leaf(data_argument, data, storage, storage),
        _as_leaf("scale", scale, format.scale.dtype, np.dtype(np.uint8)),
    )


def _as_leaf(argument: str, value: Any, dtype: np.dtype, leaf_dtype: np.dtype) -> Array:
    got = getattr(value, "dtype", type(value).__name__)
    if not hasattr(value, "dtype") or got not in (dtype, np.uint8):
        allowed = " or ".join(sorted({dtype.name, "uint8"}))
        raise TypeError(f"{argument} must be an array of {allowed}; got {got}")
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(dtype=leaf_dtype)
    return jnp.asarray(value) if got == leaf_dtype else _reinterpret(jnp.asarray(value), leaf_dtype)


# A bitcast has the derivative zero. This must not, or a gradient would vanish in silence.
@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _reinterpret(x: Array, dtype: np.dtype) -> Array:
    return x.view(dtype)


_reinterpret.defjvp(partial(no_derivative, "MXArray"))


def as_tensor_scale(value: Any, encoding: Encoding, data: Array) -> Any:
    """The leaf for a scalar, for one number for each matrix, or for one for each line."""
    format, blocks = encoding.format, encoding.blocks
    if (value is not None) != format.has_tensor_scale:
        allowed = "a float32, 1.0 if there is none," if format.has_tensor_scale else "None"
        raise ValueError(f"tensor_scale must be {allowed} for {format}; got {value!r}")
    if value is None:
        return None
    dtype = getattr(value, "dtype", type(value).__name__)
    if not isinstance(value, float) and (isinstance(dtype, str) or dtype != np.float32):
        raise TypeError(f"tensor_scale must be a float, or an array of float32; got {dtype}")
    lines, given = blocks.line_shape(encoding.shape(data)), np.shape(value)
    matrices = lines[: -blocks.tensor_rank(len(lines))]
    if given in ((), (1,), matrices):
        aligned = (*given, *[1] * (len(lines) - len(given)))
    elif given in (lines, _without_blocked(lines, blocks)):
        aligned = lines
    else:
        raise ValueError(
            f"tensor_scale must be a scalar, or have the shape {matrices} of one number for each "
            f"matrix; got shape {given}"
        )
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(lines, np.float32)
    return jnp.broadcast_to(jnp.asarray(value, jnp.float32).reshape(aligned), lines)


def for_each_matrix(lines: Any, blocks: Blocks) -> Any:
    """Undoes `as_tensor_scale`.

    Rows that were quantized apart keep one number each. Under a trace no shape can depend on
    that, so their matrix gets NaN.
    """
    rank = blocks.tensor_rank(lines.ndim)
    if isinstance(lines, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(lines.shape[:-rank], np.float32)
    within = tuple(range(-rank, 0))
    least, most = lines.min(within, initial=np.inf), lines.max(within, initial=-np.inf)
    if isinstance(least, jax.core.Tracer) or not (least < most).any():
        return jnp.where(least < most, jnp.nan, most)
    return lines.reshape(_without_blocked(lines.shape, blocks))


def _without_blocked(lines: tuple[int, ...], blocks: Blocks) -> tuple[int, ...]:
    return tuple(lines[axis] for axis in range(-len(lines), 0) if axis not in blocks.axes)
