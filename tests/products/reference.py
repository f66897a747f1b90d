"""A layer's three products, from the oracle and NumPy's einsum."""

import dataclasses
import zlib

import jax
import numpy as np
import oracle

import jax_mxquant as mx

KEY = np.uint32([0, 7])
_Q = mx.Quantizer
# Each operand has options of its own, so that a mix-up shows.
MIXED = mx.Recipe(
    forward=mx.Product(_Q("e4m3fn", scale_rule="floor"), _Q("e2m1", tiles=True)),
    input_gradient=mx.Product(_Q("e5m2", block_size=16), _Q("e2m3", tiles=True, scale_rule="even")),
    weight_gradient=mx.Product(_Q("e1m2", round_mode="floor"), None),
)
RECIPES = {
    "plain": mx.Recipe(),
    "mxfp8": mx.MXFP8,
    "mixed": MIXED,
    "mxfp4": mx.MXFP4,
    "nvfp4": mx.NVFP4,
}


def _rotated(x, axis, size):
    x = np.moveaxis(oracle.float64(x), axis, -1)
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    x = (x.reshape(-1, size) @ oracle.hadamard(size)).reshape(x.shape)
    return np.moveaxis(np.float32(x) * np.float32(size**-0.5), -1, axis)


def _quantized(x, labels, summed, kept, quantizer, role):
    if quantizer is None:
        return oracle.float64(x)
    if not summed:
        return _quantized(x[..., None], labels + "_", "_", kept, quantizer, role)[..., 0]
    axis = [labels.index(label) for label in summed[-1] + kept[-1:] * quantizer.tiles]
    options = dataclasses.asdict(quantizer)
    del options["tiles"]
    if quantizer.round_mode == "stochastic":
        options["key_words"] = np.asarray(jax.random.fold_in(KEY, zlib.crc32(role.encode())))
    return oracle.float64(oracle.fake_quantize(x, axis=axis, **options))


def reference(x, w, g, labels, recipe):
    """The result and both gradients, under `KEY`. Labels are "lhs rhs result contraction"."""
    left, right, out, k = labels.split(" ")
    m, n = (
        "".join(c for c in own if c not in other) for own, other in [(left, right), (right, left)]
    )

    def product(name, first, second, summed, result):
        options, operands = getattr(recipe, name), []
        for side, (a, own, kept) in {"lhs": first, "rhs": second}.items():
            quantizer = getattr(options, side)
            if options.hadamard:
                is_nvfp4 = "nvfp4" in [each.format for each in (options.lhs, options.rhs) if each]
                a = _rotated(a, own.index(summed[-1]), 16 if is_nvfp4 else 32)
            operands.append(_quantized(a, own, summed, kept, quantizer, f"{name}.{side}"))
        return np.einsum(f"{first[1]},{second[1]}->{result}", *operands)

    return [
        product("forward", (x, left, m), (w, right, n), k, out),
        product("input_gradient", (g, out, m), (w, right, k), n, left),
        product("weight_gradient", (x, left, k), (g, out, n), m, right),
    ]


def products(function, x, w, g):
    out, pullback = jax.vjp(function, x, w)
    return out, *pullback(g)


def assert_close(got, expected, tolerance=2e-6):
    for one, other in zip(got, expected, strict=True):
        assert one.shape == other.shape
        other = oracle.float64(other)
        bound = tolerance * np.abs(other[np.isfinite(other)]).max(initial=0)
        np.testing.assert_allclose(oracle.float64(one), other, rtol=0, atol=bound)
