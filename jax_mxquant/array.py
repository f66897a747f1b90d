"""`MXArray`: elements and scales that travel as one pytree."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_mxquant import arguments, layout, primitives, sharding
from jax_mxquant.arguments import Axis
from jax_mxquant.formats import Format, FormatLike, as_format
from jax_mxquant.scheme import Blocks, Shape


class Encoding(NamedTuple):
    """The static part of an MXArray. It holds no sizes, so vmap and scan can change them."""

    format: Format
    blocks: Blocks
    dtype: np.dtype
    spare_nibble: bool
    # How far each blocked axis reaches into a short last block. Leaves that were joined after one
    # may fit each other in shape, and then only this tells. None is unknown, and matches anything.
    remainders: tuple[int, ...] | None = None

    @classmethod
    def of(cls, format: Format, blocks: Blocks, dtype: np.dtype, shape: Shape) -> "Encoding":
        spare_nibble = layout.has_spare_nibble(shape[-1], format)
        return cls(format, blocks, dtype, spare_nibble, blocks.remainders(shape))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Encoding)
            and self[:-1] == other[:-1]
            and (self.remainders == other.remainders or None in (self.remainders, other.remainders))
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:-1])


@jax.tree_util.register_pytree_with_keys_class
class MXArray:
    """An array in an MX format: small elements, and a power-of-two scale for each block.

    Args:
      data: the elements. FP8 has JAX's own dtype, or is its bytes. FP6 is uint8, one code a
        byte. FP4 is uint8, two codes a byte along the last axis, the even one in the low nibble.
      scale: float8_e8m0fnu or its bytes, in the array's shape with each blocked axis divided by
        `block_size`, rounded up.
      format: a name such as "e4m3fn", a dtype or an aclnn number.
      axis: the axis along which blocks run, or a pair of axes for square tiles.
      block_size: the length of a block, or the side of a tile.
      dtype: what `dequantize` returns by default.
      shape: the array's shape. It is needed only for an odd last axis in FP4.
    """

    __slots__ = ("_data", "_encoding", "_scale_bytes")

    def __init__(
        self,
        data: ArrayLike,
        scale: ArrayLike,
        format: FormatLike,
        *,
        axis: Axis = -1,
        block_size: int = 32,
        dtype: DTypeLike = jnp.bfloat16,
        shape: Sequence[int] | None = None,
    ) -> None:
        element = as_format(format)
        self._data, self._scale_bytes = _as_leaves("data", data, scale, element)
        stored = self._data.shape
        arguments.require_rank(len(stored), 1, "data")
        if shape is not None and (
            not isinstance(shape, Sequence)
            or not shape
            or layout.stored_shape(tuple(shape), element) != stored
        ):
            raise ValueError(f"shape must be that of the {element} in data {stored}; got {shape}")
        self._encoding = Encoding.of(
            element,
            arguments.as_blocks(axis, block_size, len(stored)),
            arguments.as_float_dtype(dtype),
            _logical_shape(stored, element, False) if shape is None else tuple(shape),
        )
        parts(self)

    @classmethod
    def from_ascend(
        cls,
        y: ArrayLike,
        scale: ArrayLike,
        format: FormatLike,
        *,
        axis: int = -1,
        block_size: int = 32,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> "MXArray":
        """Wraps an operator's output: `mxscale`, `scale1` (axis -1) or `scale2` (axis -2)."""
        element = as_format(format)
        data, paired = _as_leaves("y", y, scale, element)
        axis = arguments.as_axis(axis, data.ndim)
        blocks = arguments.as_blocks(axis, block_size, data.ndim)
        shape = _logical_shape(data.shape, element, spare_nibble=False)
        expected = layout.paired_shape(shape, blocks.size, axis)
        if paired.shape != expected:
            raise ValueError(
                f"scale must have shape {expected} for {element} of shape {shape} in "
                f"{_describe(blocks)}; got {paired.shape}"
            )
        scale = _unpair(paired, blocks, shape)
        return cls(data, scale, format, axis=axis, block_size=block_size, dtype=dtype)

    @property
    def data(self) -> Array:
        """The elements, as they are stored."""
        return self._data

    @property
    def scale(self) -> Array:
        """One float8_e8m0fnu for each block."""
        # The leaf is bytes, since zeros_like and pad would fill an E8M0 array with NaN.
        scale: Any = self._scale_bytes
        if isinstance(scale, jax.ShapeDtypeStruct):
            return scale.update(dtype=jnp.float8_e8m0fnu)
        return scale.view(jnp.float8_e8m0fnu)

    @property
    def format(self) -> str:
        return self._encoding.format.name

    @property
    def axis(self) -> int | tuple[int, ...]:
        """The blocked axis, or the pair of them, counted from the end."""
        axes = self._encoding.blocks.axes
        return axes[0] if len(axes) == 1 else axes

    @property
    def block_size(self) -> int:
        return self._encoding.blocks.size

    @property
    def dtype(self) -> np.dtype:
        """The dtype that went in."""
        return self._encoding.dtype

    @property
    def shape(self) -> Shape:
        return _logical_shape(self._data.shape, self._encoding.format, self._encoding.spare_nibble)

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements and the scales together."""
        return math.prod(self._data.shape) + math.prod(self._scale_bytes.shape)

    @property
    def mT(self) -> "MXArray":  # noqa: N802
        """The same values with the last two axes swapped."""
        return _transpose(self)

    @property
    def _leading_axes(self) -> int:
        """How many axes come before the blocked ones."""
        return self.ndim + self._encoding.blocks.axes[0]

    def __getitem__(self, index: Any) -> "MXArray":
        """Indexes the axes before the blocked ones."""
        data, scale, encoding = parts(self)
        items = index if isinstance(index, tuple) else (index,)
        leading = self._leading_axes
        axis = 0
        for item in items:
            is_mask = item is not None and np.dtype(getattr(item, "dtype", type(item))) == bool
            used = np.ndim(item) if is_mask else int(item is not None)
            if item is Ellipsis or axis + used > leading:
                raise IndexError(
                    f"an index may cover only the {leading} axes before the blocked ones of "
                    f"{self!r}, without '...'; got {index!r}"
                )
            if arguments.is_integer(item) and _is_out_of_range(item, data.shape[axis]):
                raise IndexError(f"index {item} is out of range for axis {axis} of {self!r}")
            axis += used
        return assemble(data[index], scale[index], encoding)

    def __iter__(self) -> Iterator["MXArray"]:
        if self._leading_axes < 1:
            raise TypeError(f"{self!r} has no axis before the blocked ones to iterate over")
        return (self[index] for index in range(self.shape[0]))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self!r} is not an array of numbers; jax_mxquant.dequantize gives one")

    def __repr__(self) -> str:
        # jax.tree.map may have put anything in the leaves.
        shape = list(self.shape) if getattr(self._data, "shape", ()) else "[?]"
        return f"MXArray({self.format}{shape}, {_describe(self._encoding.blocks)}, {self.dtype})"

    def __getstate__(self) -> tuple[Array, Array, bytes]:
        # A pickle names no internal class, so it still opens when those change.
        return self._data, self._scale_bytes, _serialize(self._encoding)

    def __setstate__(self, state: tuple[Array, Array, bytes]) -> None:
        self._data, self._scale_bytes, self._encoding = *state[:2], _deserialize(state[2])
        self._learn_remainders()

    def _learn_remainders(self) -> None:
        blocks = self._encoding.blocks
        if len(getattr(self._data, "shape", ())) >= -blocks.axes[0]:
            self._encoding = self._encoding._replace(remainders=blocks.remainders(self.shape))

    def tree_flatten(self) -> tuple[tuple[Array, Array], Encoding]:
        return (self._data, self._scale_bytes), self._encoding

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], Encoding]:
        key = jax.tree_util.GetAttrKey
        return [(key("data"), self._data), (key("scale"), self._scale_bytes)], self._encoding

    @classmethod
    def tree_unflatten(cls, encoding: Encoding, leaves: Sequence[Any]) -> "MXArray":
        self = object.__new__(cls)
        self._data, self._scale_bytes = leaves
        self._encoding = encoding
        if encoding.remainders is None:
            self._learn_remainders()
        return self


def assemble(data: Array, scale_bytes: Array, encoding: Encoding) -> MXArray:
    """An MXArray from parts that are known to fit."""
    return MXArray.tree_unflatten(encoding, (data, scale_bytes))


def parts(q: MXArray) -> tuple[Array, Array, Encoding]:
    """Elements, scale bytes and encoding, checked: mapping over a blocked axis breaks them."""
    (data, scale), encoding = q.tree_flatten()
    format, blocks = encoding.format, encoding.blocks
    dtypes = [getattr(leaf, "dtype", type(leaf)) for leaf in (data, scale)]
    if dtypes != [format.storage, np.uint8]:
        raise TypeError(
            f"the leaves of an {format} MXArray must be {format.storage} data and uint8 scale "
            f"bytes; got {dtypes[0]} and {dtypes[1]}"
        )
    if data.ndim < -blocks.axes[0]:
        raise ValueError(
            f"data must have rank {-blocks.axes[0]} or more for {_describe(blocks)}; got shape "
            f"{data.shape}. Map or scan only over the axes before the blocked ones."
        )
    if scale.shape != blocks.scale_shape(q.shape):
        raise ValueError(
            f"scale must have shape {blocks.scale_shape(q.shape)} for {format} of shape "
            f"{q.shape} in {_describe(blocks)}; got {scale.shape}"
        )
    if encoding != encoding._replace(remainders=blocks.remainders(q.shape)):
        raise ValueError(
            f"the leaves of {q!r} were cut or joined along a blocked axis whose last block is "
            "short, so elements no longer lie under their own scales. Dequantize first."
        )
    return data, scale, encoding


def _describe(blocks: Blocks) -> str:
    if len(blocks.axes) == 1:
        return f"blocks of {blocks.size} along axis {blocks.axes[0]}"
    return f"{blocks.size}x{blocks.size} tiles over axes {blocks.axes}"


def _is_out_of_range(index: int, length: int) -> bool:
    """JAX would silently clamp such an index."""
    return not jax.export.is_symbolic_dim(length) and not -length <= index < length


def _logical_shape(stored: Shape, format: Format, spare_nibble: bool) -> Shape:
    return (*stored[:-1], 2 * stored[-1] - spare_nibble) if format.packed else tuple(stored)


def _as_leaves(data_argument: str, data: Any, scale: Any, format: Format) -> tuple[Array, Array]:
    return (
        _as_leaf(data_argument, data, format.storage, format.storage),
        _as_leaf("scale", scale, np.dtype(jnp.float8_e8m0fnu), np.dtype(np.uint8)),
    )


def _as_leaf(argument: str, value: Any, dtype: np.dtype, leaf_dtype: np.dtype) -> Array:
    got = getattr(value, "dtype", type(value).__name__)
    if not hasattr(value, "dtype") or got not in (dtype, np.uint8):
        allowed = " or ".join(sorted({dtype.name, "uint8"}))
        raise TypeError(f"{argument} must be an array of {allowed}; got {got}")
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(dtype=leaf_dtype)
    return jnp.asarray(value) if got == leaf_dtype else _reinterpret(jnp.asarray(value), leaf_dtype)


# A bitcast has the derivative zero. These two must not, or a gradient would vanish in silence.
@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _reinterpret(x: Array, dtype: np.dtype) -> Array:
    return x.view(dtype)


@jax.custom_jvp
def _swap_bytes(data: Array) -> Array:
    return data.view(jnp.uint8).mT.view(data.dtype)  # As floats, they would be converted.


_reinterpret.defjvp(partial(primitives.no_derivative, "MXArray"))
_swap_bytes.defjvps(lambda tangent, *_: tangent.mT)


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def _unpair(paired: Array, blocks: Blocks, shape: Shape) -> Array:
    result = sharding.result_type(jax.typeof(paired), blocks.scale_shape(shape), np.uint8)
    unpair = partial(layout.from_paired, blocks=blocks, shape=shape)
    return sharding.automatically(unpair, result, paired)


@partial(jax.jit, inline=True)
def _transpose(q: MXArray) -> MXArray:
    data, scale, (format, blocks, dtype, *_) = parts(q)
    arguments.require_rank(q.ndim, 2, "an MXArray to transpose")
    *leading, rows, columns = q.shape
    if format.packed:
        shape = layout.stored_shape((*leading, columns, rows), format)
        result = sharding.result_type(jax.typeof(data.mT), shape, np.uint8)
        repack = partial(layout.transpose_packed, columns=columns)
        data = sharding.automatically(repack, result, data)
    else:
        data = _swap_bytes(data)
    axes = tuple(sorted({-1: -2, -2: -1}.get(axis, axis) for axis in blocks.axes))
    encoding = Encoding.of(format, Blocks(axes, blocks.size), dtype, (*leading, columns, rows))
    return assemble(data, scale.mT, encoding)


def _serialize(encoding: Encoding) -> bytes:
    format, (axes, size), dtype, spare_nibble, _ = encoding
    return json.dumps([format.name, axes, size, dtype.name, spare_nibble]).encode()


def _deserialize(serialized: bytes) -> Encoding:
    format, axes, size, dtype, spare_nibble = json.loads(serialized)
    return Encoding(as_format(format), Blocks(tuple(axes), size), jnp.dtype(dtype), spare_nibble)


jax.export.register_pytree_node_serialization(
    MXArray,
    serialized_name="jax_mxquant.MXArray",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
)
