"""What the self-check runs, and how it judges a result against pure JAX's."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_mxquant as mx
from jax_mxquant._arrays import array
from jax_mxquant._backends.xla.quantize import block_maxima
from jax_mxquant._numerics import axes, packing
from jax_mxquant._spec import operator_options as vendor
from jax_mxquant._spec.formats import Format
from jax_mxquant._spec.schemes import SCALE_RULES, Blocks

SAME, CLOSE, DOCUMENTED, DIFFERENT = "same", "close", "documented", "DIFFERENT"
_OPERATORS = {
    "tiles": vendor.TILES,
    "rows": Blocks((-1,), 32),
    "columns": Blocks((-2,), 32),
    "rows of 96": Blocks((-1,), 96),
}
_OUTPUTS = 320


class Case(NamedTuple):
    form: str
    options: str
    function: Callable[..., Any]  # It takes the operands, and `backend`.
    operands: tuple[Any, ...]
    judge: Callable[[Any, Any], str]
    is_named: bool = True  # Otherwise no kernel can do all of it, and it runs with `None`.


def sample(dtype: np.dtype, rows: int, columns: int) -> np.ndarray:
    """Three matrices: ordinary values with ties, tiles of every magnitude, and special values."""
    rng, info = np.random.default_rng(0), jnp.finfo(dtype)
    x = rng.standard_normal((3, rows, columns))
    x[0, ::2] = np.round(x[0, ::2] * 8) / 8
    down, across = (rows + 31) // 32, (columns + 31) // 32
    exponents = np.round(np.linspace(info.minexp - 6, info.maxexp - 4, down * across))
    x[1] *= np.kron(2.0 ** exponents.reshape(down, -1), np.ones((32, 32)))[:rows, :columns]
    x[2, :32, :32] = 0
    specials = [np.nan, np.inf, -np.inf, -0.0, float(info.max), -float(info.smallest_subnormal)]
    x[2, -1, rng.choice(columns, len(specials), replace=False)] = specials
    return x.astype(dtype)


def quantizing(samples: list[np.ndarray], may_flush: bool) -> Iterator[list[Case]]:
    """For each form and format, a case for each dtype and set of options."""
    for format in vendor.DST_TYPES:
        for form, blocks in _OPERATORS.items():
            rules = [rule for rule in vendor.scale_rules(format, blocks) if rule != (2, 0)]
            choices = itertools.product(samples, vendor.round_modes(format), rules)
            yield [_operator(form, format, may_flush, *choice) for choice in choices]
        for form, function in _ARRAY_FORMS.items():
            modes = ["stochastic"] if "stochastic" in form else vendor.round_modes(format)
            yield [
                Case(
                    form,
                    f"{x.dtype} to {format}, {mode}, {rule}",
                    partial(function, format=format.name, scale_rule=rule, round_mode=mode),
                    (x, jax.random.key(0)) if mode == "stochastic" else (x, None),
                    partial(
                        _bytes, x, mode, may_flush and (format.packed or rule != "rceil"), may_flush
                    ),
                )
                for x, mode, rule in itertools.product(samples, modes, SCALE_RULES[:2])
            ]


def _with_key(function: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    return lambda x, key, **options: function(x, key=key, **fixed, **options)


_ARRAY_FORMS = {
    "dual": _with_key(mx.quantize_dual),
    "fake": _with_key(mx.fake_quantize),
    "stochastic rows": _with_key(mx.quantize),
    "stochastic columns": _with_key(mx.quantize, axis=-2),
}


def _operator(
    form: str, format: Format, may_flush: bool, x: np.ndarray, mode: str, rule: tuple[int, float]
) -> Case:
    blocks = _OPERATORS[form]
    options = {"round_mode": mode, "scale_alg": rule[0], "dst_type_max": rule[1]}
    operator: Any = partial(mx.dynamic_mx_quant, axis=blocks.axes[0], block_size=blocks.size)
    operator = mx.dynamic_block_mx_quant if blocks.are_tiles else operator

    def judge(got: Any, expected: Any) -> str:
        if not _are_equal(got[1:], expected[1:]):
            return DIFFERENT
        wrap = partial(mx.MXArray.from_ascend, axis=blocks.axes[-1], block_size=blocks.size)
        pair = (wrap(y, scale, format.name) for y, scale, *_ in (got, expected))
        return _bytes(
            x, mode, may_flush and not blocks.are_tiles and rule[0] != 1, may_flush, *pair
        )

    text = f"{x.dtype} to {format}, {mode}, scale_alg {rule[0]}" + f", {rule[1]:g}" * bool(rule[1])
    return Case(form, text, partial(operator, dst_type=format.name, **options), (x,), judge)


def _are_equal(got: Any, expected: Any) -> bool:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)
    return all(np.asarray(ours).tobytes() == np.asarray(theirs).tobytes() for ours, theirs in pairs)


def _bytes(
    x: np.ndarray, mode: str, zeroes_byte_0: bool, may_flush: bool, got: Any, expected: Any
) -> str:
    if _are_equal(got, expected):
        return SAME
    if not may_flush:
        return DIFFERENT
    if isinstance(got, jax.Array):  # Values show no scales, so any tiny one may be flushed.
        values, wanted = (np.asarray(each, np.float64) for each in (got, expected))
        is_flushed = (values == 0) & (np.abs(wanted) < 2.0**-110)
        is_same = (values == wanted) | np.isnan(values) & np.isnan(wanted)
        return DOCUMENTED if (is_same | is_flushed).all() else DIFFERENT
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    zeroes_byte_0 &= not isinstance(got, tuple) or x.dtype == np.float32
    allowed = (_only_flushed(x, mode, zeroes_byte_0, *pair) for pair in pairs)
    return DOCUMENTED if all(allowed) else DIFFERENT


def _only_flushed(
    x: np.ndarray, mode: str, zeroes_byte_0: bool, got: mx.MXArray, expected: mx.MXArray
) -> bool:
    """Whether they differ only where an Ascend device may give signed zeros: see docs/ascend.md."""
    (_, bytes, _), (format, blocks, *_) = array.checked(expected)
    scale, value = np.asarray(axes.repeat(bytes, blocks, x.shape)), x.astype(np.float64)
    subnormal = np.abs(value) < 2.0**-126
    normals = block_maxima(jnp.asarray(~subnormal, jnp.uint8), blocks)
    may_be_zero = (
        (scale == 0) & zeroes_byte_0
        | subnormal & (x.dtype == jnp.bfloat16)
        | (np.asarray(axes.repeat(normals, blocks, x.shape)) == 0)
        | (mode == "floor") & (value < 0) & (-value < 2.0 ** (scale - 127.0 - 134))
    )
    data = [np.asarray(q.data).view(np.uint8) for q in (got, expected)]
    codes, wanted = map(packing.unpack, data) if format.packed else data
    is_zeroed = may_be_zero & (codes == wanted & 1 << format.element.bits - 1)
    return _are_equal(got.scale, expected.scale) and bool(((codes == wanted) | is_zeroed).all())


def products(rows: int, columns: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    x, w, g = map(rng.standard_normal, [(rows, columns), (columns, _OUTPUTS), (rows, _OUTPUTS)])
    fp4, tiles = (mx.Quantizer("e2m1", scale_rule="floor", tiles=each) for each in (False, True))
    e4m3, e5m2 = mx.Quantizer("e4m3fn"), mx.Quantizer("e5m2")
    for name, recipe, dtype in [
        ("MXFP8", mx.MXFP8, jnp.bfloat16),
        ("e5m2 gradients", _recipe(e4m3, e4m3, e5m2), jnp.float16),
        ("e2m1 with tiles", _recipe(fp4, tiles, fp4), jnp.bfloat16),
        ("MXFP4", mx.MXFP4, jnp.bfloat16),
        ("NVFP4", mx.NVFP4, jnp.float32),
    ]:
        operands = *(each.astype(dtype) for each in (x, w, g)), jax.random.key(0)
        options, step = f"{np.dtype(dtype)}, {name}", partial(_step, recipe)
        yield Case("training step", options, step, operands, _sums, "FP4" not in name)
    yield from _on_stored_weights(x, w)


def _on_stored_weights(x: np.ndarray, w: np.ndarray) -> Iterator[Case]:
    rows, whole = len(x), len(w) - len(w) % 32
    for format, axis, tokens, recipe in [
        *itertools.product(["mxfp4", "mxfp8"], [-1], [1, rows], [None, mx.MXFP8]),
        *itertools.product(["mxfp4", "nvfp4"], [-2], [1, rows], [None]),
    ]:
        weight = np.moveaxis(w[:whole], 0, axis).astype(jnp.bfloat16)
        q = mx.quantize(weight, format, axis=axis, backend="xla")
        # Other tools leave the elements of a NaN block as they are.
        stored, encoding = array.checked(q)
        q = array.assemble(stored._replace(scale=stored.scale.at[0, 0].set(255)), encoding)
        layout = "nk" if axis == -1 else "kn"
        options = f"{tokens} x {format} [{layout}]" + ", MXFP8 input" * bool(recipe)
        product = partial(mx.einsum, f"mk,{layout}->mn", recipe=recipe)
        yield Case(
            "stored weight", options, product, (x[:tokens, :whole].astype(q.dtype), q), _sums
        )


def _recipe(x: mx.Quantizer, weight: mx.Quantizer, gradient: mx.Quantizer) -> mx.Recipe:
    return mx.Recipe(mx.Product(x, weight), mx.Product(gradient, weight), mx.Product(x, gradient))


def _step(recipe: mx.Recipe, x: Any, w: Any, g: Any, key: Any, *, backend: str | None) -> Any:
    layer = partial(mx.matmul, recipe=recipe, key=key, precision="highest", backend=backend)
    result, pullback = jax.vjp(layer, x, w)
    return result, *pullback(g)


def _sums(got: Any, expected: Any) -> str:
    """The order of summation is free, and may move a result to the next number of its dtype."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        step = float(jnp.finfo(theirs.dtype).eps)
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        noise = 1e-4 * np.nanmax(np.abs(theirs))
        if not np.allclose(ours, theirs, rtol=step, atol=noise, equal_nan=True):
            return DIFFERENT
    return CLOSE
