"""`quantize_weights`: a model's weights as `MXArray`s, blocked along the axes that it sums over."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxquant import _terminal
from jax_mxquant._arrays import arguments, array
from jax_mxquant._arrays.array import MXArray
from jax_mxquant._arrays.quantization import quantize
from jax_mxquant._models import calibration, following, gptq, tracing
from jax_mxquant._models.calibration import Inputs, Matrices
from jax_mxquant._models.following import Findings
from jax_mxquant._models.trees import Copy
from jax_mxquant._numerics import packing
from jax_mxquant._spec.formats import FLOAT_DTYPES, FormatLike, as_format
from jax_mxquant._spec.products import Axes
from jax_mxquant._spec.schemes import Blocks, Scheme, Shape


def quantize_weights(
    fun: Callable[..., Any],
    params: Any,
    *args: Any,
    format: FormatLike = "mxfp4",
    select: Callable[[str], bool] | None = None,
    method: str = "nearest",
    scale_rule: str | None = None,
) -> Any:
    """`params`, with the weights of the products in `fun(params, *args)` stored in MX.

    Run the result with `autocast(fun)`.

    Args:
      fun: any function that JAX can trace.
      params: a pytree. Its weights are those that `autocast` would switch.
      args: an example, of which only the shapes count. For "gptq", the calibration batch.
      format: any format of `quantize`.
      select: which leaves may be quantized, by paths such as "params/Dense_0/kernel". None takes
        all but tables that are also used for lookups.
      method: "nearest" rounds each value alone. "gptq" keeps the products' results closer.
      scale_rule: the default is "even" for FP4 and FP6, and "rceil" for 8 bits.
    """
    tracing.check(fun, select)
    known = as_format(format)
    rule = arguments.as_weight_scale_rule(scale_rule, known)
    if arguments.one_of("method", method, ("nearest", "gptq")) == "gptq":
        _require_values(params, args)
    traced = tracing.trace(fun, select, params, args, {})
    found = following.follow(traced)
    parts = _parts_played(
        traced, found, {*found.lost, *(found.looked_up if select is None else ())}
    )
    if not parts and not any(use.site.is_stored for use in found.uses):
        tables = tracing.listed([traced.leaves[leaf].path for leaf in sorted(found.looked_up)])
        cause = f"Tables for lookups need select: {tables}." if found.uses and tables else ""
        raise ValueError(
            f"quantize_weights found nothing to quantize. {cause or traced.describe_weights()}"
            + found.describe_lost(traced.leaves)
        )
    found.warn_of_lost(traced.leaves, "quantize_weights leaves some weights as they are:")

    stored = {}
    for leaf, (axes, *_) in _terminal.progress(parts.items(), desc="rounding"):
        weight = traced.leaves[leaf].value
        stored[leaf] = quantize(weight, format, axis=axes.summed[-1], scale_rule=rule)
    if method == "gptq":
        # What helps one product would harm another that sums over other axes.
        layouts = {
            leaf: Matrices(stored[leaf].shape, axes, known.block_size)
            for leaf, (axes, *others) in parts.items()
            if not others and stored[leaf].size
        }
        inputs = calibration.calibrate(traced, found.plan, layouts)
        scheme = Scheme(known, Blocks((-2,), known.block_size), rule)
        with _terminal.progress(desc="GPTQ", total=len(inputs), delay=0, leave=True) as progress:
            for leaf, layout in layouts.items():
                own = {i: inputs.pop((leaf, i)) for i in range(layout.count) if (leaf, i) in inputs}
                weight = traced.leaves[leaf].value
                stored[leaf] = _by_gptq(scheme, weight, stored[leaf], layout, own, progress)
    replacements = {traced.leaves[leaf].keys: q for leaf, q in stored.items()}
    return Copy((params,), replacements.get).tree[0]


def _require_values(params: Any, args: Any) -> None:
    for leaf in jax.tree.leaves((params, args)):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                "method='gptq' needs the values of params and args, so it cannot run under jit or "
                f"on shapes alone; got {leaf}"
            )


def _parts_played(
    traced: tracing.Traced, found: Findings, skipped: set[int]
) -> dict[int, list[Axes]]:
    """For each leaf to quantize, the parts that its axes play: once for each way that it is summed.

    Batch axes are those that choose a matrix, as for a layer or an expert.
    """
    kept: dict[int, dict[tuple[int, ...], frozenset[int]]] = {}
    for weight, site, _ in found.uses:
        axes = site.multiplication.axes[site.side]
        for view in sorted(weight.views, key=lambda view: view.leaf):
            leaf = traced.leaves[view.leaf]
            summed = _in_block_order(view.along(axes.summed), leaf.value.shape)
            is_float = jax.dtypes.canonicalize_dtype(leaf.value.dtype) in FLOAT_DTYPES
            if summed and is_float and not leaf.is_stored and view.leaf not in skipped:
                ways, own = kept.setdefault(view.leaf, {}), view.along(axes.kept) - set(summed)
                ways[summed] = ways.get(summed, own) & own

    def axes_of(ndim: int, summed: tuple[int, ...], kept: frozenset[int]) -> Axes:
        batch = tuple(axis for axis in range(ndim) if axis not in {*summed, *kept})
        return Axes(batch, tuple(sorted(kept)), summed)

    return {
        leaf: [axes_of(traced.leaves[leaf].value.ndim, *way) for way in ways.items()]
        for leaf, ways in sorted(kept.items())
    }


def _in_block_order(axes: frozenset[int], shape: Shape) -> tuple[int, ...]:
    """In order, but blocks run along the last, which so should not be of length 1."""
    return tuple(sorted(axes, key=lambda axis: (shape[axis] > 1, axis)))


def _by_gptq(
    scheme: Scheme,
    weight: Any,
    nearest: MXArray,
    layout: Matrices,
    inputs: dict[int, Inputs],
    progress: Any,
) -> MXArray:
    """A matrix that had no inputs keeps its `nearest` bytes. All keep its tensor scale."""
    stored, encoding = array.checked(nearest)
    data, scale, lines = jax.device_get(stored)
    codes = packing.unpack(data)[..., : nearest.shape[-1]] if scheme.format.packed else data
    codes, scales = layout.of(codes.view(np.uint8)), layout.of_blocks(scale).copy()
    lines = None if lines is None else layout.of_blocks(np.broadcast_to(lines, scale.shape))
    matrices = layout.of(np.asarray(weight, nearest.dtype))
    for index, (gram, tokens) in inputs.items():
        codes[index], scales[index] = gptq.round_matrix(
            scheme,
            matrices[index],
            gram,
            np.float32(tokens),
            None if lines is None else lines[index],
        )
        progress.update()
    codes = jnp.asarray(layout.restored(codes, nearest.shape))
    data = packing.pack_all(codes) if scheme.format.packed else codes.view(data.dtype)
    result = stored._replace(data=data, scale=layout.restored(scales, scale.shape))
    placed = jax.tree.map(lambda old: old.sharding if old.committed else None, stored)
    return array.assemble(jax.device_put(result, placed), encoding)
