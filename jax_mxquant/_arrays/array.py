"""`MXArray`: elements and scales that travel as one pytree."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_mxquant._arrays import arguments, indexing, leaves, shaping
from jax_mxquant._arrays.arguments import Axis, Input
from jax_mxquant._arrays.mapping import Parts
from jax_mxquant._backends import sharding
from jax_mxquant._numerics import packing
from jax_mxquant._spec import encodings
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.formats import FORMATS, FormatLike, as_format
from jax_mxquant._spec.schemes import Blocks, Shape

_PAIRED_FORMATS = tuple(format for format in FORMATS if not format.has_tensor_scale)


@jax.tree_util.register_pytree_with_keys_class
class MXArray:
    """An array in an MX format: small elements, and a scale for each block.

    Args:
      data: the elements. FP8 has JAX's own dtype and MXINT8 is int8, or they are their bytes. FP6
        is uint8, one code a byte. FP4 is uint8, two codes a byte along the last axis, the even one
        in the low nibble.
      scale: float8_e8m0fnu, or for NVFP4 float8_e4m3fn, or its bytes. It has the array's shape with
        each blocked axis divided by `block_size`, rounded up.
      format: a name such as "e4m3fn", a dtype or an aclnn number.
      axis: the axis along which blocks run, or a pair of axes for square tiles.
      block_size: the length of a block, or the side of a tile. The default is the format's.
      dtype: what `dequantize` returns by default.
      shape: the array's shape. It is needed only for an odd last axis in FP4.
      tensor_scale: for NVFP4 only, the float32 that multiplies the scales of each matrix.
    """

    __slots__ = ("_encoding", "_stored", "_transposed_from")
    __array_ufunc__ = None  # so that NumPy leaves `x @ q` to us

    def __init__(
        self,
        data: ArrayLike,
        scale: ArrayLike,
        format: FormatLike,
        *,
        axis: Axis = -1,
        block_size: int | None = None,
        dtype: DTypeLike = jnp.bfloat16,
        shape: Sequence[int] | None = None,
        tensor_scale: ArrayLike | None = None,
    ) -> None:
        known = as_format(format)
        data, scale = leaves.as_bytes("data", data, scale, known)
        arguments.require_rank(data.ndim, 1, "data")
        if shape is None:
            shape = encodings.unpacked_shape(data.shape, known)
        elif (
            not isinstance(shape, Sequence)
            or not shape
            or encodings.packed_shape(tuple(shape), known) != data.shape
        ):
            raise ValueError(f"shape must be that of the {known} in data {data.shape}; got {shape}")
        blocks = arguments.as_blocks(axis, block_size, known, data.ndim)
        encoding = Encoding.of(known, blocks, arguments.as_float_dtype(dtype), tuple(shape))
        lines = leaves.as_tensor_scale(tensor_scale, encoding, data)
        self._adopt(Stored(data, scale, lines), encoding)
        checked(self)

    def _adopt(self, stored: Stored, encoding: Encoding) -> None:
        blocks = encoding.blocks
        if (
            encoding.remainders is None
            and len(getattr(stored.data, "shape", ())) >= -blocks.axes[0]
        ):
            encoding = encoding._replace(remainders=blocks.remainders(encoding.shape(stored.data)))
        self._stored, self._encoding = stored, encoding
        self._transposed_from: tuple[MXArray, tuple[int, ...]] | None = None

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
        known = as_format(format, allowed=_PAIRED_FORMATS)
        data, paired = leaves.as_bytes("y", y, scale, known)
        axis = arguments.as_axis(axis, data.ndim)
        blocks = arguments.as_blocks(axis, block_size, known, data.ndim)
        shape = encodings.unpacked_shape(data.shape, known)
        expected = encodings.paired_shape(shape, blocks.size, axis)
        if paired.shape != expected:
            raise ValueError(
                f"scale must have shape {expected} for {known} of shape {shape} in {blocks}; got "
                f"{paired.shape}"
            )
        scale = _unpair(paired, blocks, shape)
        return cls(data, scale, format, axis=axis, block_size=block_size, dtype=dtype)

    def to_ascend(self) -> tuple[Array, Array]:
        """`(y, scale)` in the operators' layout. For tiles, `scale` is `scale1`."""
        (data, scale, _), (format, blocks, _, spare_nibble, _) = checked(self)
        if format not in _PAIRED_FORMATS or spare_nibble:
            raise ValueError(
                f"the operators' layout has no tensor scale or odd last axis in FP4; got {self}"
            )
        return data, _pair(scale, blocks, self.shape)

    @property
    def data(self) -> Array:
        """The elements, as they are stored."""
        return self._stored.data

    @property
    def scale(self) -> Array:
        """One for each block: float8_e8m0fnu, or for NVFP4 float8_e4m3fn."""
        # The leaf is bytes, since zeros_like and pad would fill an E8M0 array with NaN.
        scale: Any = self._stored.scale
        dtype = self._encoding.format.scale.dtype
        if isinstance(scale, jax.ShapeDtypeStruct):
            return scale.update(dtype=dtype)
        return scale.view(dtype)

    @property
    def tensor_scale(self) -> Array | None:
        """For NVFP4, one float32 for each matrix. For other formats, None.

        Where the rows of a matrix were quantized apart, there is one for each row.
        """
        lines = self._stored.tensor_scale
        return None if lines is None else leaves.for_each_matrix(lines, self._encoding.blocks)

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
        return self._encoding.shape(self._stored.data)

    @property
    def ndim(self) -> int:
        return len(self._stored.data.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """That of the elements."""
        return self._stored.data.sharding

    @property
    def nbytes(self) -> int:
        """The size of the elements and the scales together."""
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(self))

    @property
    def T(self) -> "MXArray":  # noqa: N802
        """The same values with the axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> "MXArray":  # noqa: N802
        """The same values with the last two axes swapped."""
        arguments.require_rank(self.ndim, 2, "an MXArray to transpose")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: Any) -> "MXArray":
        """The same values with the axes in another order, as for a JAX array."""
        source, earlier = transposed_from(self)
        order = tuple([earlier[axis] for axis in arguments.as_order(len(earlier), *axes)])
        if order == tuple(range(self.ndim)):
            return source
        result = of(shaping.transpose(parts(source), order))
        if isinstance(result.data, jax.core.Tracer):  # Outside a trace it would keep both alive.
            result._transposed_from = source, order
        return result

    def reshape(self, *shape: Any) -> "MXArray":
        """The same values in another shape, in which each block lies along one axis."""
        return of(shaping.reshape(parts(self), arguments.as_shape(self.shape, *shape)))

    if TYPE_CHECKING:  # The products set these.

        def __matmul__(self, other: Any) -> Array: ...
        def __rmatmul__(self, other: Any) -> Array: ...

    def __getitem__(self, index: Any) -> "MXArray":
        """Takes any index along axes that are not blocked, and whole blocks along the others."""
        return of(indexing.get(parts(self), index))

    @property
    def at(self) -> "_Place":
        """`q.at[index].set(value)` gives q with other values at `q[index]`."""
        return _Place(self)

    def __iter__(self) -> Iterator["MXArray"]:
        if self.ndim + self._encoding.blocks.axes[0] < 1:
            raise TypeError(f"{self!r} has no axis before the blocked ones to iterate over")
        return (self[index] for index in range(self.shape[0]))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self!r} is not an array of numbers; jax_mxquant.dequantize gives one")

    def __repr__(self) -> str:
        # jax.tree.map may have put anything in the leaves.
        shape = list(self.shape) if getattr(self.data, "shape", ()) else "[?]"
        return f"MXArray({self.format}{shape}, {self._encoding.blocks}, {self.dtype})"

    def tree_flatten(self) -> tuple[Sequence[Any], Encoding]:
        has_tensor_scale = self._encoding.format.has_tensor_scale
        return self._stored if has_tensor_scale else self._stored[:2], self._encoding

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Encoding]:
        children, encoding = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, Stored._fields)
        return list(zip(keys, children, strict=False)), encoding

    @classmethod
    def tree_unflatten(cls, encoding: Encoding, children: Sequence[Any]) -> "MXArray":
        self = object.__new__(cls)
        self._adopt(Stored(*children), encoding)
        return self


class _Place:
    def __init__(self, array: MXArray, index: Any = ...) -> None:
        self.array, self.index = array, index

    def __getitem__(self, index: Any) -> "_Place":
        return _Place(self.array, index)

    def set(self, value: MXArray | Input) -> MXArray:
        """Floats are quantized into the array's format, with a rule that does not saturate."""
        if isinstance(value, MXArray):
            return of(indexing.updated(parts(self.array), self.index, parts(value)))
        floats = np.float32(value) if isinstance(value, int | float) else value
        floats = arguments.as_input(floats, "value")
        return of(indexing.updated(parts(self.array), self.index, floats))


def assemble(stored: Stored, encoding: Encoding) -> MXArray:
    """An MXArray from leaves that are known to fit their encoding."""
    return MXArray.tree_unflatten(encoding, stored)


def checked(q: MXArray) -> tuple[Stored, Encoding]:
    """The leaves and their encoding, once it is checked that they fit each other."""
    leaves.check(q._stored, q._encoding)
    return q._stored, q._encoding


def parts(q: MXArray) -> Parts:
    """They are checked only when a move is traced, so that an eager call is quick."""
    return Parts(q._stored, q._encoding)


def of(parts: Parts) -> MXArray:
    return assemble(parts.stored, parts.encoding)


def transposed_from(q: MXArray) -> tuple[MXArray, tuple[int, ...]]:
    """The array that was transposed in this trace to give q, and the order. Or else q itself."""
    return q._transposed_from or (q, tuple(range(q.ndim)))


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def _unpair(paired: Array, blocks: Blocks, shape: Shape) -> Array:
    result = sharding.result_type(jax.typeof(paired), blocks.scale_shape(shape), np.uint8)
    unpair = partial(packing.from_paired, blocks=blocks, shape=shape, axis=blocks.axes[-1])
    return sharding.automatically(unpair, result, paired)


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def _pair(scale: Array, blocks: Blocks, shape: Shape) -> Array:
    paired = encodings.paired_shape(shape, blocks.size, blocks.axes[-1])
    result = sharding.result_type(jax.typeof(scale), paired, jnp.float8_e8m0fnu)
    pair = partial(packing.to_paired, blocks=blocks, shape=shape, axis=blocks.axes[-1])
    return sharding.automatically(pair, result, scale)
