"""How each tool names, types and orders the tensors of an MX array: one row for each way."""

import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_mxquant._spec.formats import E2M1, E2M3, E3M2, E4M3FN, E5M2, NVFP4, Format
from jax_mxquant._spec.schemes import Blocks, Shape
from jax_mxquant.checkpoint import _packings
from jax_mxquant.checkpoint._files import Type
from jax_mxquant.checkpoint._packings import Packing

_U8, _I8, _U32, _F4 = (jnp.dtype(name) for name in ("uint8", "int8", "uint32", "float4_e2m1fn"))


class Evidence(enum.Enum):
    """What it takes to know that tensors follow a convention."""

    TENSORS = "their names, dtypes and shapes"
    NO_DENIAL = "those, unless the folder's config names another scheme"
    CONFIG = "a config that names the format"
    MARK = "the writer's own description of the weight, inside the file"


class Swizzle(enum.Enum):
    EACH_MATRIX = enum.auto()
    ALL_ROWS = enum.auto()  # A stack of matrices counts as one.


class Convention(NamedTuple):
    """In the names, {} stands for the last part of the array's name, such as "weight"."""

    writer: str
    format: Format
    evidence: Evidence
    elements: str = "{}"
    scales: str | None = "{}_scale"  # None if they lie among the elements
    tensor_scale: str | None = None  # None is 1
    divides: bool = False  # The tensor scale is stored as its inverse.
    dtypes: tuple[np.dtype, ...] = ()  # of the elements, if not the format's own
    packed_as: Packing | None = None  # if not as in an MXArray
    scale_dtype: np.dtype | None = None  # if bytes stand for E4M3 scales
    swizzle: Swizzle | None = None
    block_size: int | None = None  # if not the format's own
    tiles: bool = False
    axis_per_block: bool = False  # The elements are [..., blocks, 16].
    any_name: bool = False  # not only LAYER.weight

    @property
    def key(self) -> str:
        """Tells the rows apart, in plain text."""
        names = self.elements, self.scales, self.tensor_scale
        return " ".join(map(str, (self.writer, self.format, *names, self.swizzle, self.tiles)))

    @property
    def is_unmistakable(self) -> bool:
        """No other scheme has these names and dtypes, so tensors that have them must fit."""
        return self.writer in LAYOUTS and self.format in (E2M1, E4M3FN)

    @property
    def blocks(self) -> Blocks:
        return Blocks((-2, -1) if self.tiles else (-1,), self.block_size or self.format.block_size)

    @property
    def packing(self) -> Packing:
        return self.packed_as or (_packings.NIBBLES if self.format.packed else _packings.BYTES)

    @property
    def element_dtypes(self) -> tuple[np.dtype, ...]:
        return self.dtypes or (self.format.element.storage,)

    @property
    def scale_dtypes(self) -> tuple[np.dtype, ...]:
        own = self.scale_dtype or self.format.scale.dtype
        return (own,) if self.format.has_tensor_scale else (_U8, own)

    def reads_like(self, other: "Convention") -> bool:
        return (self.key, self.blocks) == (other.key, other.blocks)

    def parts(self, name: str) -> list[str]:
        """The names of the stored tensors: elements, and any scales and tensor scale."""
        layer, dot, leaf = name.rpartition(".")
        templates = filter(None, (self.elements, self.scales, self.tensor_scale))
        return [layer + dot + template.replace("{}", leaf) for template in templates]

    def array_name(self, elements: str) -> str | None:
        """That of the array whose elements would be stored under this name."""
        before, after = self.elements.split("{}")
        layer, dot, leaf = elements.removesuffix(after).rpartition(".")
        name = layer + dot + leaf.removeprefix(before)
        is_named_so = elements.endswith(after) and leaf.startswith(before)
        return name if is_named_so and (self.any_name or is_layer_weight(name)) else None

    def holds(self, shape: Shape) -> bool:
        """Only tiles may be ragged."""
        rank = 2 if self.tiles or self.swizzle else 1
        granule = math.lcm(self.packing.length, 1 if self.tiles else self.blocks.size)
        return len(shape) >= rank and shape[-1] % granule == 0

    def types(self, shape: Shape) -> list[Type]:
        """Those of the parts of a new array."""
        dtype, scales = self.element_dtypes[0], self.blocks.scale_shape(shape)
        row = shape[-1] // self.packing.length * self.packing.nbytes // dtype.itemsize
        types = [Type(dtype, (*scales, 16) if self.axis_per_block else (*shape[:-1], row))]
        if self.scales:
            padded = _packings.swizzled_shape(self.swizzled_as(shape)) if self.swizzle else scales
            types.append(Type(self.scale_dtypes[0], padded))
        if self.tensor_scale:
            types.append(Type(np.dtype(np.float32), shape[:-2] or (1,) * self.divides))
        return types

    def swizzled_as(self, shape: Shape) -> Shape:
        """The matrices in which an array's scales are swizzled."""
        *rows, columns = self.blocks.scale_shape(shape)
        return (math.prod(rows), columns) if self.swizzle is Swizzle.ALL_ROWS else (*rows, columns)

    def shape(self, elements: Type, *others: Type) -> Shape | None:
        """That of the array in parts of these types, or None if they do not fit each other."""
        rank = 1 + self.axis_per_block
        if len(elements.shape) < rank or (self.axis_per_block and elements.shape[-1] != 16):
            return None
        units, rest = divmod(
            math.prod(elements.shape[-rank:]) * elements.bits, 8 * self.packing.nbytes
        )
        shape = (*elements.shape[:-rank], units * self.packing.length)
        if rest or not self.holds(shape):
            return None
        if self.swizzle:  # Tools give these bytes various shapes.
            if others[0].nbytes != math.prod(_packings.swizzled_shape(self.swizzled_as(shape))):
                return None
        elif self.scales and others[0].shape != self.blocks.scale_shape(shape):
            return None
        if self.tensor_scale and math.prod(others[-1].shape) != 1:
            matrices = shape[:-2]
            return shape if others[-1].shape in [matrices + (1,) * n for n in range(3)] else None
        return shape


def _variants(row: Convention, *formats: Format, **changes: object) -> list[Convention]:
    return [row._replace(format=format, **changes) for format in formats]  # type: ignore[arg-type]


_FP4_DTYPES = _U8, _I8, _F4
_GPT_OSS = Convention(
    "gpt-oss", E2M1, Evidence.TENSORS, "{}_blocks", "{}_scales", axis_per_block=True, any_name=True
)
_COMPRESSED = Convention("compressed-tensors", E2M1, Evidence.TENSORS, "{}_packed")
_TORCHAO = Convention("torchao", NVFP4, Evidence.MARK, "_{}_qdata", "_{}_scale", any_name=True)
_COMFYUI = Convention("ComfyUI", E4M3FN, Evidence.MARK, swizzle=Swizzle.EACH_MATRIX)
_GGUF = Convention("GGUF", NVFP4, Evidence.MARK, scales=None, packed_as=_packings.GGUF_NVFP4)
_MODELOPT = Convention("ModelOpt", E2M1, Evidence.NO_DENIAL)
_DEEPSEEK = Convention("DeepSeek", E4M3FN, Evidence.NO_DENIAL, scales="scale")
_MINIMAX = Convention("MiniMax", E4M3FN, Evidence.TENSORS, scales="{}_scale_inv")
_MLX = Convention("MLX", E2M1, Evidence.NO_DENIAL, scales="scales", dtypes=(_U32,))

# Tensors are read by the first row that fits, so marked weights come first.
CONVENTIONS = (
    *(
        row._replace(swizzle=swizzle)
        for swizzle in (None, Swizzle.ALL_ROWS)
        for row in (
            _TORCHAO._replace(tensor_scale="_{}_per_tensor_scale", dtypes=_FP4_DTYPES),
            *_variants(_TORCHAO, NVFP4, E2M1, dtypes=_FP4_DTYPES),
            *_variants(_TORCHAO, E4M3FN, E5M2, E2M3, E3M2),
        )
    ),
    _COMFYUI,
    _COMFYUI._replace(
        format=NVFP4, tensor_scale="{}_scale_2", packed_as=_packings.HIGH_NIBBLE_FIRST
    ),
    _GGUF._replace(tensor_scale="scale"),
    _GGUF._replace(any_name=True),
    _GGUF._replace(format=E2M1, packed_as=_packings.GGUF_MXFP4, any_name=True),
    _GPT_OSS,
    _GPT_OSS._replace(elements="{}.blocks", scales="{}.scales"),
    _COMPRESSED,
    _COMPRESSED._replace(format=E4M3FN, elements="{}"),  # also ModelOpt, Quark and msmodelslim
    _COMPRESSED._replace(format=E2M3, packed_as=_packings.SIXES),
    _COMPRESSED._replace(format=NVFP4, tensor_scale="{}_global_scale", divides=True),
    _MODELOPT._replace(dtypes=_FP4_DTYPES),  # also Quark and msmodelslim
    _MODELOPT._replace(format=NVFP4, tensor_scale="{}_scale_2", dtypes=_FP4_DTYPES),
    Convention("Quark", E5M2, Evidence.NO_DENIAL),
    *_variants(Convention("Quark", E2M3, Evidence.CONFIG), E2M3, E3M2, packed_as=_packings.SIXES),
    _DEEPSEEK._replace(format=E2M1, dtypes=(_I8, _U8, _F4)),
    _DEEPSEEK,
    _MINIMAX,
    *(
        _DEEPSEEK._replace(scales=scales, tiles=True, block_size=size)
        for scales in ("scale", "{}_scale_inv")
        for size in (128, 32)
    ),
    _MLX,
    _MLX._replace(format=E4M3FN),
    _MLX._replace(format=NVFP4, scale_dtype=_U8),
)
# New arrays are saved in the first row of one of these that has their format.
LAYOUTS = (_GPT_OSS.writer, _COMPRESSED.writer)


def is_layer_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"
