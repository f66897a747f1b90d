"""How checkpoints name and shape the two tensors of an MX array."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_mxquant._spec.encodings import packed_shape
from jax_mxquant._spec.formats import E2M1, E4M3FN, Format
from jax_mxquant._spec.schemes import Blocks, Shape

BLOCKS = Blocks((-1,), 32)
SCALE_DTYPES = np.dtype(np.uint8), np.dtype(jnp.float8_e8m0fnu)


class Convention(NamedTuple):
    """The array NAME is stored as NAME + `elements` and NAME + `scales`."""

    layout: str
    format: Format
    elements: str
    scales: str
    axis_per_block: bool = False  # elements are [..., blocks, 16]
    linear_only: bool = False  # NAME is LAYER.weight, and new arrays are matrices

    def takes_name(self, name: str) -> bool:
        return not self.linear_only or is_layer_weight(name)

    def elements_shape(self, scales: Shape) -> Shape:
        block = packed_shape((BLOCKS.size,), self.format)[0]
        return (*scales, block) if self.axis_per_block else (*scales[:-1], scales[-1] * block)


# An array is saved in the first convention of the layout that has its format.
CONVENTIONS = (
    Convention("gpt-oss", E2M1, "_blocks", "_scales", axis_per_block=True),
    Convention("gpt-oss", E2M1, ".blocks", ".scales", axis_per_block=True),
    Convention("compressed-tensors", E2M1, "_packed", "_scale", linear_only=True),
    Convention("compressed-tensors", E4M3FN, "", "_scale", linear_only=True),
)
LAYOUTS = tuple(dict.fromkeys(each.layout for each in CONVENTIONS))


def is_layer_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"
