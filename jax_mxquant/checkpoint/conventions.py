"""How checkpoints name and shape the two tensors of an MX array."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxquant import array, layout
from jax_mxquant.array import MXArray
from jax_mxquant.checkpoint.files import Tensor
from jax_mxquant.formats import E2M1, E4M3FN, Format
from jax_mxquant.scheme import Blocks, Shape

_BLOCKS = Blocks((-1,), 32)
# With one of these beside a weight, its scale bytes alone do not give its values.
_OTHER_SCHEMES = ("_global_scale", "_scale_2", "_zero_point", "_g_idx")


class Spelling(NamedTuple):
    """The array NAME is stored as NAME + `elements` and NAME + `scales`."""

    format: Format
    elements: str
    scales: str
    axis_per_block: bool = False  # elements are [..., blocks, 16]
    linear_only: bool = False  # NAME is LAYER.weight, and saved arrays are matrices

    def takes_name(self, name: str) -> bool:
        return not self.linear_only or name.rpartition(".")[2] == "weight"

    def elements_shape(self, scales: Shape) -> Shape:
        block = layout.stored_shape((_BLOCKS.size,), self.format)[0]
        return (*scales, block) if self.axis_per_block else (*scales[:-1], scales[-1] * block)


# An array is saved in the first spelling of the layout that has its format.
LAYOUTS = {
    "gpt-oss": (
        Spelling(E2M1, "_blocks", "_scales", axis_per_block=True),
        Spelling(E2M1, ".blocks", ".scales", axis_per_block=True),
    ),
    "compressed-tensors": (
        Spelling(E2M1, "_packed", "_scale", linear_only=True),
        Spelling(E4M3FN, "", "_scale", linear_only=True),
    ),
}


class Entry(NamedTuple):
    """What loads under one name: a plain tensor, or the two tensors of an MX array."""

    name: str
    elements: Tensor
    scales: Tensor | None = None
    spelling: Spelling | None = None

    def load(self) -> MXArray | jax.Array | np.ndarray:
        if self.scales is None or self.spelling is None:
            plain = self.elements.read()
            # While x64 is off, JAX would cut 64-bit numbers down to 32.
            fits = jax.dtypes.canonicalize_dtype(plain.dtype) == plain.dtype
            return jax.device_put(plain) if fits else plain
        shape = self.scales.shape
        if not shape or self.elements.shape != self.spelling.elements_shape(shape):
            files = " and ".join(sorted({str(self.elements.file), str(self.scales.file)}))
            raise ValueError(
                f"{files}: the scales of {self.name!r}, of shape {shape}, do not fit its "
                f"{self.spelling.format} elements, of shape {self.elements.shape}, in blocks of "
                "32. To load the rest, leave it out with `select`"
            )
        stored = self.spelling._replace(axis_per_block=False).elements_shape(shape)
        leaves = self.elements.read().reshape(stored), self.scales.read().view(np.uint8)
        data, scale = jax.device_put(leaves)
        return MXArray(data, scale, self.spelling.format.name)


def group(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Pairs elements with their scales. All other tensors stay as they are."""
    entries: dict[str, Entry] = {}
    pairs = {stored: _pair(stored, tensors) for stored in tensors}
    scales = {pair.name + pair.spelling.scales for pair in pairs.values() if pair and pair.spelling}
    for stored, tensor in tensors.items():
        if stored in scales:
            continue
        entry = pairs[stored] or Entry(stored, tensor)
        if entry.name in entries:
            raise ValueError(
                f"{tensor.file}: duplicate name {entry.name!r}: {stored!r} and another tensor, in "
                f"{entries[entry.name].elements.file.name}, would both load under it"
            )
        entries[entry.name] = entry
    return entries


def _pair(stored: str, tensors: Mapping[str, Tensor]) -> Entry | None:
    """The MX array whose elements are the tensor `stored`, if there is one."""
    for spelling in (spelling for spellings in LAYOUTS.values() for spelling in spellings):
        name = stored.removesuffix(spelling.elements)
        scales = tensors.get(name + spelling.scales)
        if (
            stored.endswith(spelling.elements)
            and spelling.takes_name(name)
            and tensors[stored].dtype == spelling.format.storage
            and scales is not None
            and scales.dtype in (np.uint8, jnp.float8_e8m0fnu)
            and not any(name + suffix in tensors for suffix in _OTHER_SCHEMES)
        ):
            return Entry(name, tensors[stored], scales, spelling)
    return None


def split(name: str, q: MXArray, layout_name: str) -> dict[str, Any]:
    """The two tensors that store q."""
    data, scale, encoding = array.parts(q)
    spellings = LAYOUTS[layout_name]
    spelling = next((each for each in spellings if each.format == encoding.format), None)
    if spelling is None:
        allowed = " or ".join(sorted({each.format.name for each in spellings}))
    elif encoding.blocks != _BLOCKS or q.shape[-1] % _BLOCKS.size:
        allowed = "whole blocks of 32 along the last axis"
    elif not spelling.takes_name(name) or (spelling.linear_only and q.ndim != 2):
        allowed = "matrices named LAYER.weight"
    else:
        elements = np.asarray(data).reshape(spelling.elements_shape(scale.shape))
        return {name + spelling.elements: elements, name + spelling.scales: scale}
    raise ValueError(f"tensor {name!r}: the {layout_name} layout holds only {allowed}; got {q!r}")
