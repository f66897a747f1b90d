"""The one product, whose operands are arrays or stored in MX."""

from jax_mxquant import _compat
from jax_mxquant._primitives import rules
from jax_mxquant._primitives.dot import batching, derivatives, operands, types
from jax_mxquant._primitives.dot.batching import dot
from jax_mxquant._spec.products import Dot

__all__ = ["dot"]

_compat.let_policies_see_a_dot(
    rules.define(
        Dot.name,
        result_types=types.result_type,
        decompose=operands.quantize_apart,
        batch=batching.batch,
        jvp=derivatives.jvp,
        transpose=derivatives.transpose,
    ),
    lambda request, **_: (request.dimension_numbers, request.dtype),
)
