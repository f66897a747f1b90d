"""Sorts the matrices of a checkpoint by how they are stored."""

from typing import NamedTuple

import numpy as np

from jax_mxquant._spec.formats import FLOAT_DTYPES
from jax_mxquant.checkpoint._catalog import Catalog


class Matrices(NamedTuple):
    """Names. A stack of matrices counts as one."""

    floats: list[str]
    mx: list[str]
    others: list[str]  # of integers or FP8
    deep: list[str]  # of rank 4 or more

    @classmethod
    def of(cls, catalog: Catalog) -> "Matrices":
        floats, mx, others, deep = matrices = cls([], [], [], [])
        for name, weight in catalog.entries.items():
            dtype, shape = catalog.tensors[catalog.parts(name)[0]].type
            shape = catalog.outline(name).shape if weight else shape
            if len(shape) > 3:
                deep.append(name)
            elif len(shape) > 1 and 0 not in shape:
                is_float = dtype in (*FLOAT_DTYPES, np.float64)
                (mx if weight else floats if is_float else others).append(name)
        # The scales of a layer in some other quantization scheme are not weights.
        layers = {name.rpartition(".")[0] for name in others}
        for name in list(floats):
            layer, _, part = name.rpartition(".")
            if layer in layers and ("scale" in part or part == "biases"):
                floats.remove(name)
        return matrices
