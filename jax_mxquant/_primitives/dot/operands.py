"""What a step does to each operand before they are multiplied: align, rotate and quantize it."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mxquant import _compat
from jax_mxquant._backends import choice, sharding
from jax_mxquant._backends.xla.dot import rounds_as_it_reads
from jax_mxquant._compat import Target
from jax_mxquant._numerics import groups, hadamard, noise, packing
from jax_mxquant._numerics.axes import first
from jax_mxquant._primitives import rules
from jax_mxquant._primitives.quantize import dequantize, quantize
from jax_mxquant._primitives.rules import NoDerivativeError
from jax_mxquant._spec.encodings import Encoding, Stored
from jax_mxquant._spec.products import LHS, RHS, SIDES, Axes, Dot, Ragged, Rounding, replaced
from jax_mxquant._spec.requests import Paired, Quantize, RoundTrip


class Arrangement(NamedTuple):
    """The linear part: groups of tokens are aligned, and then one axis is rotated."""

    rotation: int
    group_sizes: Array | None = None
    granule: int = 1

    def __bool__(self) -> bool:
        return self.rotation > 1 or self.group_sizes is not None

    def apply(self, x: Array, axis: int) -> Array:
        return self._run(partial(_arrange, self.rotation, self.granule, axis), x)

    def undo(self, y: Array, axis: int, length: int) -> Array:
        """The transpose of `apply`, whose input had `length` along the axis."""
        return self._run(partial(_arrange_back, self.rotation, self.granule, axis, length), y)

    def _run(self, function: Callable[..., Array], x: Array) -> Array:
        return sharding.typed_like(function, jax.typeof(x), x, self.group_sizes) if self else x


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _arrange(rotation: int, granule: int, axis: int, x: Array, sizes: Array | None) -> Array:
    if sizes is not None:
        x = groups.align(x, sizes, granule)
    return hadamard.rotate(x, axis - x.ndim, rotation) if rotation > 1 else x


@partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _arrange_back(
    rotation: int, granule: int, axis: int, length: int, y: Array, sizes: Array | None
) -> Array:
    arrange = partial(_arrange, rotation, granule, axis, sizes=sizes)
    return jax.linear_transpose(arrange, first(y, length, axis))(y)[0]


def values(operand: Any, encoding: Encoding | None) -> Array:
    """An operand as an array. Stored codes get no gradient."""
    if encoding is None:
        return operand
    return dequantize(encoding, packing.compact(jax.lax.stop_gradient(operand), encoding))


def rounded(
    rounding: Rounding | None, axes: Axes, backend: str | None, x: Array, key: Array | None
) -> Array:
    if rounding is None:
        return x
    return _quantize(RoundTrip(rounding.scheme(axes, x.ndim)), rounding, backend, x, key)


def kept_for_later(
    rounding: Rounding | None, axes: Axes, backend: str | None, x: Array, key: Any, dtype: np.dtype
) -> tuple[Any, Encoding | None]:
    """The values of `rounded` in `dtype`, as MX bytes wherever that can be done."""
    if rounding is None:
        return x, None
    if not jax.export.is_symbolic_dim(x.shape[-1]):
        try:
            kept, encoding = _encoded(
                rounding, axes, backend, x, key, choice.expects_pairs(backend)
            )
            return encoding._replace(dtype=dtype).in_bytes(kept)
        except NoDerivativeError:  # This is itself being differentiated, which needs the values.
            pass
    return rounded(rounding, axes, backend, x, key).astype(dtype), None


def _encoded(
    rounding: Rounding, axes: Axes, backend: str | None, x: Array, key: Any, wants_pairs: bool
) -> tuple[Stored | Paired, Encoding]:
    """With `wants_pairs`, the scales along the summed axis stay in the operators' layout."""
    scheme, mesh = rounding.scheme(axes, x.ndim), jax.typeof(x).sharding.mesh
    is_whole = not (mesh.explicit_axes or mesh.auto_axes)  # A shard might split a pair.
    in_pairs = wants_pairs and is_whole and not scheme.format.has_tensor_scale
    request = Quantize((scheme,), in_pairs, rounding.is_twinned)
    [result] = _quantize(request, rounding, backend, x, key)
    if in_pairs:
        summed = axes.summed[-1] - x.ndim
        result = Paired(result.data, {summed: result.scales[summed].view(jnp.uint8)})
    return result, Encoding.of(scheme.format, scheme.blocks, x.dtype, x.shape)


def rounded_dtype(before: np.dtype, arranged: np.dtype) -> np.dtype:
    """A rotation gives float32. bfloat16 holds its MX values, and is multiplied faster."""
    return before if before == jnp.bfloat16 else arranged


def _quantize(request: Any, rounding: Rounding, backend: str | None, x: Array, key: Any) -> Any:
    if not rounding.is_stochastic:
        return quantize(request, backend, x)
    if key is None:
        raise ValueError(
            f"recipe.{rounding.role} rounds stochastically, so it needs a key from "
            "jax.random.key, a fresh one at each step; got key=None"
        )

    def seeds(key: Array) -> Array:
        if key.ndim:
            return jax.vmap(seeds)(key)
        # Each operand of each product has noise of its own.
        return noise.seed(jax.random.fold_in(key, np.uint32(zlib.crc32(rounding.role.encode()))))

    return rules.bind(request, backend, x, seeds(key))


def quantize_apart(
    request: Dot, backend: str | None, chosen: str, target: Target | None, *operands: Any
) -> tuple[Dot, tuple[Any, ...]]:
    """Applies the request's step with the quantizing primitives, which choose their own backends.

    Returns the product that is left to do, and its operands. For a matrix unit they stay in MX.
    """
    *pair, key, sizes = operands
    step, rotation = request.step, Arrangement(request.step.rotation)
    unit = choice.multiplier(chosen)
    is_sharded = _compat.mesh_of(jax.tree.map(jax.typeof, pair)).explicit_axes
    takes_pairs = unit is not None and unit.takes_pairs and not is_sharded
    for side in SIDES:
        if (encoding := request.encodings[side]) and not takes_pairs:
            pair[side] = packing.compact(pair[side], encoding)
        x, axes, rounding = pair[side], request.axes[side], step.roundings[side]
        if side == RHS and target and rounds_as_it_reads(request, target):
            continue
        if rotation:
            x = values(x, request.encodings[side])
            request = request.replace(encodings=replaced(request.encodings, side, None))
        if rounding is None:
            pair[side] = rotation.apply(x, axes.summed[-1])
            continue
        if unit:
            x = rotation.apply(x, axes.summed[-1])
            pair[side], encoding = _encoded(rounding, axes, backend, x, key, takes_pairs)
            request = request.replace(encodings=replaced(request.encodings, side, encoding))
            step = step.without(side)
            continue
        # Tiles start afresh in each group, and a tensor scale does not see rows past the last.
        spans_tokens = rounding.tiles or rounding.format.has_tensor_scale
        by_group = request.ragged is Ragged.KEPT and side == LHS and spans_tokens
        alignment = Arrangement(1, sizes if by_group else None, rounding.block_size**rounding.tiles)
        arranged = rotation.apply(alignment.apply(x, 0), axes.summed[-1])
        result = alignment.undo(rounded(rounding, axes, backend, arranged, key), 0, x.shape[0])
        # A gradient arrives rotated, in float32. Its partner still tells what went in.
        partner = request.encodings[1 - side]
        before = partner.dtype if partner and request.gain > 1 else x.dtype
        pair[side], step = result.astype(rounded_dtype(before, result.dtype)), step.without(side)
    gain = request.gain * hadamard.gain(step.rotation)
    return request.replace(step=step._replace(rotation=1), gain=gain), (*pair, None, sizes)
