"""The JAX primitives and their rules.

Blocked axes are negative and all operands share their leading axes, so a batch is one more
leading axis. Stochastic rounding has a second operand, the seeds of `noise`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters.xla import apply_primitive

from jax_mxquant import backends, noise, sharding
from jax_mxquant.backends import xla
from jax_mxquant.backends.kernel import Target
from jax_mxquant.formats import Format
from jax_mxquant.scheme import Blocks, Scheme
from jax_mxquant.task import Form, Task


def quantize(task: Task, x: Array, key: Array | None, backend: str | None) -> list[Array]:
    operands = [x] if key is None else sharding.vary_alike(x, noise.seed(key))
    return _QUANTIZERS[task.form].bind(*operands, scheme=task.scheme, backend=backend)


def dequantize(
    data: Array, scale: Array, format: Format, blocks: Blocks, columns: int, dtype: np.dtype
) -> Array:
    operands = sharding.vary_alike(data, scale)
    return _dequantize_p.bind(
        *operands, format=format, blocks=blocks, columns=columns, dtype=dtype
    )[0]


def _quantize_abstract_eval(
    form: Form, x: ShapedArray, *seeds: ShapedArray, scheme: Scheme, backend: str | None
) -> list[ShapedArray]:
    types = Task(form, scheme).result_types(x.shape, x.dtype)
    return [sharding.result_type(x, shape, dtype) for shape, dtype in types]


def _quantize_lowering(
    form: Form, ctx: mlir.LoweringRuleContext, *operands: Any, scheme: Scheme, backend: str | None
) -> Any:
    task = Task(form, scheme)
    x: Any = ctx.avals_in[0]
    chosen = backends.choose(backend, task, x, _target(ctx, x))
    return mlir.lower_fun(partial(backends.run, chosen, task, ctx.avals_out))(ctx, *operands)


def _target(ctx: mlir.LoweringRuleContext, x: ShapedArray) -> Target:
    module, mesh = ctx.module_context, x.sharding.mesh
    # A mesh given to jit(in_shardings=...) shows only in the number of devices.
    devices = getattr(module.axis_context, "num_devices", mesh.size)
    accounted = math.prod(mesh.shape[name] for name in (*mesh.explicit_axes, *mesh.manual_axes))
    platforms = tuple(ctx.platforms or module.platforms)
    return Target(platforms, devices > accounted, module.lowering_parameters.for_export)


def _dequantize_abstract_eval(
    data: ShapedArray, scale: ShapedArray, *, columns: int, dtype: np.dtype, **_: Any
) -> list[ShapedArray]:
    return [sharding.result_type(data, (*data.shape[:-1], columns), dtype)]


def _dequantize_lowering(
    ctx: mlir.LoweringRuleContext, *operands: Any, columns: int, **params: Any
) -> Any:
    result: Any = ctx.avals_out[0]
    compute = partial(xla.dequantize, shape=result.shape, **params)
    lower = mlir.lower_fun(partial(sharding.automatically, compute, result), multiple_results=False)
    return lower(ctx, *operands)


def _batch(
    primitive: Primitive, operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    # A vmap of the identity moves mapped axes to the front, and broadcasts the other operands.
    leading = jax.vmap(lambda *each: each, in_axes=tuple(axes))(*operands)
    results = primitive.bind(*sharding.vary_alike(*leading), **params)
    return results, [0] * len(results)


def _straight_through(
    primals: Sequence[Array], tangents: Sequence[Array], **params: Any
) -> tuple[list[Array], list[Array]]:
    return _QUANTIZERS[Form.FAKE].bind(*primals, **params), [tangents[0]]


def no_derivative(name: str, *_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        f"{name} has no derivative, because stored MX codes cannot carry one. Use "
        "jax_mxquant.fake_quantize for the straight-through gradient, or pass the input "
        "through jax.lax.stop_gradient."
    )


def _define(
    name: str, abstract_eval: Callable[..., Any], lowering: Callable[..., Any]
) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, lowering)
    batching.primitive_batchers[primitive] = partial(_batch, primitive)
    ad.primitive_jvps[primitive] = (
        _straight_through if name == Form.FAKE else partial(no_derivative, name)
    )
    return primitive


_QUANTIZERS = {
    form: _define(
        form.value, partial(_quantize_abstract_eval, form), partial(_quantize_lowering, form)
    )
    for form in Form
}
_dequantize_p = _define("mx_dequantize", _dequantize_abstract_eval, _dequantize_lowering)
