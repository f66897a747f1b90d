"""The derivatives of a product.

The tangent for one side is that side's tangent, times the other operand as the gradient's step
quantizes it. So that operand is what the backward pass keeps, as MX bytes. Transposing the tangent
gives the gradient's product, which quantizes the result's gradient too.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_mxquant._backends import sharding
from jax_mxquant._numerics import groups, hadamard
from jax_mxquant._primitives import rules
from jax_mxquant._primitives.dot import operands
from jax_mxquant._primitives.dot.operands import Arrangement
from jax_mxquant._spec.products import (
    LHS,
    PLAIN,
    RHS,
    SIDES,
    Axes,
    Dot,
    Ragged,
    Step,
    ordered,
    replaced,
)


def jvp(request: Dot, backend: str | None, primals: Any, tangents: Any) -> tuple[Array, Any]:
    moving = [
        side
        for side in SIDES
        if request.encodings[side] is None and not isinstance(tangents[side], ad.Zero)
    ]
    request = _twinned(request, moving)
    result = rules.bind(
        request.replace(derived=request.derived or _couples(request)), backend, *primals
    )
    terms = [
        _tangent(request, backend, side, tangents[side], primals, jax.typeof(result))
        for side in moving
    ]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(operator.add, terms)


def _twinned(request: Dot, moving: list[int]) -> Dot:
    """Marks the roundings of what two products quantize alike, along the last two axes."""
    steps = [*request.gradients, request.step]  # by side, and then the forward one
    # An operand is read forward and for the other's gradient. The result's is read for both.
    uses = [(request.axes[1 - side], (2, 1 - side), (side, 1 - side)) for side in moving]
    uses += [(request.result_axes, (LHS, LHS), (RHS, RHS))] * (len(moving) == 2)
    for axes, *places in uses:
        first, second = (steps[step].roundings[side] for step, side in places)
        is_plain = not request.ragged and all(steps[step].rotation == 1 for step, _ in places)
        are_last = abs(axes.kept[-1] - axes.summed[-1]) == 1
        if first and second and is_plain and are_last and first.is_twin_of(second):
            for (step, side), rounding in zip(places, (first, second), strict=True):
                roundings = replaced(
                    steps[step].roundings, side, rounding._replace(is_twinned=True)
                )
                steps[step] = steps[step]._replace(roundings=roundings)
    return request.replace(gradients=(steps[LHS], steps[RHS]), step=steps[2])


def _couples(request: Dot) -> bool:
    """Whether one example of a flat product can change how another is rounded."""
    roundings = filter(None, request.step.roundings)
    return any(r.is_stochastic or r.tiles or r.format.has_tensor_scale for r in roundings)


def _tangent(
    request: Dot, backend: str | None, side: int, tangent: Array, primals: Any, result: Any
) -> Array:
    *pair, key, sizes = primals
    other, step = 1 - side, request.gradients[side]
    x, encoding, axes = pair[other], request.encodings[other], request.axes[other].transposed()
    # The gradient's product sums over this axis of the other operand, and of the result.
    axis, result_axis = axes.summed[-1], request.result_axes[1 + other][-1]
    by_group = request.ragged is Ragged.KEPT and side == RHS and step != PLAIN
    arrangement = Arrangement(step.rotation, sizes if by_group else None, step.granule)
    if by_group:
        sizes = groups.aligned_sizes(sizes, result.shape[0], step.granule)
    if arrangement or encoding is None:
        plain = operands.values(x, encoding)
        arranged = arrangement.apply(plain, axis)
        dtype = operands.rounded_dtype(plain.dtype, arranged.dtype)
        rounding = step.roundings[other]
        x, encoding = operands.kept_for_later(rounding, axes, backend, arranged, key, dtype)

    linear = request.replace(
        encodings=replaced((None, None), other, encoding),
        step=PLAIN,
        gradients=(PLAIN, PLAIN),
        cotangent=step.roundings[side],
        derived=True,
        saved=request.saved or x is not pair[other],
        gain=request.gain * hadamard.gain(step.rotation),
        dtype=np.dtype(jnp.float32) if step.rotation > 1 else request.dtype,
    )
    inputs = *replaced((tangent, tangent), other, x), key if linear.roundings else None, sizes
    if result.sharding.mesh.explicit_axes:
        shape = linear.result_types(*inputs).shape
        linear = linear.replace(
            out_sharding=sharding.result_type(result, shape, linear.dtype).sharding
        )
    term = arrangement.undo(
        rules.bind(linear, backend, *inputs), result_axis, result.shape[result_axis]
    )
    if term.dtype != request.dtype == jnp.bfloat16:
        # Transposed, this stops XLA from rotating a fused gradient that it has not rounded.
        term = jax.lax.reduce_precision(term, exponent_bits=8, mantissa_bits=7)
    return sharding.placed_as(term.astype(request.dtype), result)


def transpose(request: Dot, backend: str | None, gradient: Any, *inputs: Any) -> Any:
    """The gradient of the side in which the product is linear."""
    *pair, key, sizes = inputs
    side = RHS if ad.is_undefined_primal(pair[RHS]) else LHS
    other, primal = 1 - side, pair[side].aval
    if request.step != PLAIN or request.encodings[side]:
        raise TypeError("a product that quantizes is not linear, so it cannot be transposed")
    if isinstance(gradient, ad.Zero):
        return None
    own, partner = request.axes[side], request.axes[other]
    summed = ordered(own.summed, by=partner.summed)
    order = [*own.batch, *((*own.kept, *summed) if side == LHS else (*summed, *own.kept))]
    result_axes = request.result_axes if side == LHS else request.result_axes.transposed()
    flipped = Axes(partner.batch, tuple(sorted(partner.summed)), partner.kept)
    product = request.replace(
        axes=replaced((result_axes, result_axes), other, flipped),
        dtype=primal.dtype,
        step=Step(replaced((None, None), side, request.cotangent)),
        gradients=(PLAIN, PLAIN),
        cotangent=None,
        derived=True,
    )
    pair[side] = gradient
    if request.ragged is Ragged.KEPT and side == RHS:
        product, order = product.replace(ragged=Ragged.SUMMED), [0, *order]
    elif request.ragged is Ragged.SUMMED:  # The gradient holds one matrix for each group.
        tokens, matrices = Axes((), (0,), (1,)), Axes((), (1 + side,), (2 - side,))
        encodings = request.encodings[other], None
        product = product.replace(axes=(tokens, matrices), encodings=encodings, ragged=Ragged.KEPT)
        pair, order = [pair[other], gradient], [0, 1]
    placed = sharding.of_gradient(primal, order, jax.typeof(gradient))
    result = rules.bind(product.replace(out_sharding=placed), backend, *pair, key, sizes)
    return result.transpose(ordered(range(len(order)), by=order))
