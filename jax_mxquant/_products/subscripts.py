"""Einsum's notation, as one product between two sums."""

import itertools
from typing import Any

import jax.numpy as jnp
import opt_einsum
from jax import Array

from jax_mxquant import _compat
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._backends import sharding
from jax_mxquant._products.request import Options, multiply, placement, result_dtype
from jax_mxquant._spec.products import Axes


def einsum(subscripts: str, options: Options, key: Any, lhs: Any, rhs: Any) -> Array:
    left, right, out = _parse(subscripts, lhs.shape, rhs.shape)
    dtype = result_dtype(options, lhs, rhs)
    lhs, left = _reduced(lhs, left, right + out)
    rhs, right = _reduced(rhs, right, left + out)
    shared = [label for label in dict.fromkeys(left) if label in right]
    summed = [label for label in shared if (left + right + out).count(label) == 2]
    batch = sorted(set(shared) - set(summed), key=(out + left).index)

    def axes(labels: str) -> Axes:
        return Axes.of(len(labels), *(list(map(labels.index, part)) for part in (batch, summed)))

    kept = [labels[axis] for labels in (left, right) for axis in axes(labels).kept]
    result = "".join(batch + kept)
    if placed := placement(options, len(out), lhs, rhs):
        entries = dict(zip(out, _compat.spec_partitions(placed.spec), strict=True))
        placed = sharding.with_partitions(placed, [entries.pop(label, None) for label in result])
    # What an MXArray could not sum away before the product is summed after it.
    is_final = sorted(result) == sorted(out)
    options = options._replace(
        dtype=dtype if is_final else jnp.dtype(jnp.float32), out_sharding=placed
    )
    product = multiply((axes(left), axes(right)), options, key, lhs, rhs)
    if is_final:
        return product.transpose([result.index(label) for label in out])
    return jnp.einsum(f"{result}->{out}", product).astype(dtype)


def _parse(subscripts: str, *shapes: Any) -> list[str]:
    """The labels of lhs, rhs and the result. An axis that broadcasts gets a label of its own."""
    problem = (
        f"subscripts must fit operands of shapes {shapes[0]} and {shapes[1]}; got {subscripts!r}"
    )
    try:
        inputs, out, _ = opt_einsum.parser.parse_einsum_input((subscripts, *shapes), shapes=True)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{problem}: {error}") from None
    terms = inputs.split(",")
    if list(map(len, terms)) != list(map(len, shapes)):
        raise ValueError(problem)
    lengths: dict[str, Any] = {}
    for label, length in zip("".join(terms), shapes[0] + shapes[1], strict=True):
        if length != 1 and lengths.setdefault(label, length) != length:
            raise ValueError(f"{problem}: an axis has lengths {lengths[label]} and {length}")
    unused = (c for c in map(opt_einsum.get_symbol, itertools.count()) if c not in inputs)
    renamed = (
        "".join(
            next(unused) if n != lengths.get(c, 1) else c for c, n in zip(term, shape, strict=True)
        )
        for term, shape in zip(terms, shapes, strict=True)
    )
    return [*renamed, out]


def _reduced(x: Any, labels: str, elsewhere: str) -> tuple[Any, str]:
    """Takes an array's diagonals, and sums away the axes that only it has."""
    needed = "".join(label for label in dict.fromkeys(labels) if label in elsewhere)
    if needed == labels or isinstance(x, MXArray):
        return x, labels
    return jnp.einsum(f"{labels}->{needed}", x), needed
