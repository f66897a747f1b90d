"""The type of a product's result. Its sharding follows the rule of `jax.lax.dot_general`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jax_mxquant import _compat
from jax_mxquant._backends import sharding
from jax_mxquant._spec.products import RHS, Dot, Ragged


def result_type(request: Dot, lhs: Any, rhs: Any, key: Any, group_sizes: Any) -> ShapedArray:
    result = request.result_types(lhs, rhs, key, group_sizes)
    values = list(map(sharding.values_type, (lhs, rhs), request.encodings))
    mesh = _compat.mesh_of(values)
    spec = jax.P(*[None] * result.ndim)
    if request.out_sharding is not None:
        spec = request.out_sharding.spec
    elif mesh.explicit_axes and request.ragged:
        groups = [None] * (request.ragged is Ragged.SUMMED)
        rows, columns = request.by_result_axis(*map(_compat.partitions, values))
        taken = set(sharding.names(rows)) & set(sharding.names(columns))
        spec = jax.P(*groups, rows, None if taken else columns)
    elif mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            plain = partial(lax.dot_general, dimension_numbers=request.dimension_numbers)
            types = [
                jax.ShapeDtypeStruct(x.shape, jnp.float32, sharding=x.sharding) for x in values
            ]
            spec = jax.make_jaxpr(plain)(*types).out_avals[0].sharding.spec
    like = values[RHS]
    placed = NamedSharding(mesh, spec)
    return like.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=placed)
