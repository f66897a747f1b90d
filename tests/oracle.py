"""The numerics of docs/numerics.md in NumPy float64, by search in a table of the elements.

It shares no code and no method with the package.
"""

import ml_dtypes
import numpy as np

# bits, mantissa bits, smallest normal, largest
FORMATS = {
    "e4m3fn": (8, 3, 2.0**-6, 448.0),
    "e5m2": (8, 2, 2.0**-14, 57344.0),
    "e2m3": (6, 3, 1.0, 7.5),
    "e3m2": (6, 2, 0.25, 28.0),
    "e2m1": (4, 1, 1.0, 6.0),
    "e1m2": (4, 2, 1.0, 1.75),
}
VENDOR_FORMATS = ("e4m3fn", "e5m2", "e2m1", "e1m2")
FP4 = ("e2m1", "e1m2")
SCALE_RULES = ("floor", "rceil", "ceil", "even")
ROUND_MODES = ("rint", "round", "floor")


def elements(format):
    """The value of each non-negative finite code."""
    _, mantissa_bits, smallest_normal, largest = FORMATS[format]
    values = [0.0]
    while values[-1] < largest:
        binade = smallest_normal
        while 2 * binade <= values[-1]:
            binade *= 2
        values.append(values[-1] + binade / 2**mantissa_bits)
    return np.array(values)


def float64(x):
    with np.errstate(invalid="ignore"):  # for signalling NaNs
        return np.asarray(x).astype(np.float64)


def _axes(axis, ndim):
    return [each % ndim for each in np.atleast_1d(axis)]


def spread(scale, shape, axis=-1, block_size=32):
    for each in _axes(axis, len(shape)):
        scale = np.take(scale, np.arange(shape[each]) // block_size, each)
    return scale


def scales(x, format, axis=-1, block_size=32, scale_rule="floor"):
    """Scale bytes. A number for `scale_rule` is the dst_type_max of scale_alg=2."""
    _, mantissa_bits, _, largest = FORMATS[format]
    top = np.nan_to_num(np.abs(float64(x)), nan=np.inf, posinf=np.inf)
    for each in _axes(axis, top.ndim):
        if top.shape[each]:
            top = np.maximum.reduceat(top, np.arange(0, top.shape[each], block_size), each)
    half, exponent = np.frexp(top)
    largest_half, largest_exponent = np.frexp(largest)
    if scale_rule in SCALE_RULES:
        bump = {
            "floor": False,
            "rceil": half > largest_half,
            "ceil": half > 0.5,
            "even": 2 * half >= 2 - 2.0 ** -(mantissa_bits + 1),
        }[scale_rule]
    else:
        bump = 2 * half > scale_rule / 4 + (2.0**-8 if x.dtype == np.float16 else 0)
    byte = np.clip(exponent - largest_exponent + bump + 127, 0, 254)
    return np.select([np.isinf(top), top == 0], [255, 0], byte).astype(np.uint8)


def codes(x, format, scale, round_mode="rint"):
    """One code for each element, given one scale byte for each."""
    table = elements(format)
    value = np.where(scale == 255, 0.0, float64(x)) * 2.0 ** (127.0 - scale)
    negative, magnitude = np.signbit(value), np.minimum(np.abs(value), table[-1])
    below = np.searchsorted(table, magnitude, "right") - 1
    above = np.searchsorted(table, magnitude, "left")
    middle = (table[below] + table[above]) / 2
    up = {
        "rint": (magnitude > middle) | ((magnitude == middle) & (above % 2 == 0)),
        "round": magnitude >= middle,
        "floor": negative,
        "toward zero": False,
        "away from zero": True,
    }[round_mode]
    return (np.where(up, above, below) + negative * 2 ** (FORMATS[format][0] - 1)).astype(np.uint8)


def pack(codes, format):
    if format not in FP4:
        return codes
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def values(codes, format, scale, dtype):
    """Dequantizes finite codes, given one scale byte for each."""
    negative, index = np.divmod(codes, 2 ** (FORMATS[format][0] - 1))
    exact = elements(format)[index] * 2.0 ** (scale - 127.0)
    finite = np.minimum(exact, float(ml_dtypes.finfo(dtype).max))
    # float32 holds every such product exactly, so the cast through it rounds once.
    return np.where(scale == 255, np.nan, np.where(negative, -finite, finite)).astype(dtype)


def _encode(x, format, axis=-1, block_size=32, scale_rule="floor", round_mode="rint"):
    scale = scales(x, format, axis, block_size, scale_rule)
    each = spread(scale, x.shape, axis, block_size)
    return codes(x, format, each, round_mode), scale, each


def quantize(x, format, **options):
    """The stored elements and the scales, as bytes."""
    element_codes, scale, _ = _encode(x, format, **options)
    return pack(element_codes, format), scale


def fake_quantize(x, format, dtype=None, **options):
    element_codes, _, each = _encode(x, format, **options)
    return values(element_codes, format, each, dtype or x.dtype)


def _in_pairs(scale, axis):
    widths = [(0, 0)] * scale.ndim
    widths[axis] = (0, scale.shape[axis] % 2)
    scale = np.pad(scale, widths)
    return np.stack([np.take(scale, np.arange(k, scale.shape[axis], 2), axis) for k in (0, 1)], -1)


def _rule(scale_alg=0, dst_type_max=0):
    return ["floor", "rceil", dst_type_max or 6][scale_alg]


def dynamic_mx_quant(x, format, axis=-1, block_size=32, round_mode="rint", **algorithm):
    options = {"block_size": block_size, "round_mode": round_mode, "scale_rule": _rule(**algorithm)}
    y, scale = quantize(x, format, axis=axis, **options)
    return y, _in_pairs(scale, axis)


def dynamic_block_mx_quant(x, format, round_mode="rint", **algorithm):
    rule = _rule(**algorithm)
    y, scale = quantize(x, format, axis=(-2, -1), round_mode=round_mode, scale_rule=rule)
    return y, _in_pairs(spread(scale, x.shape, -2), -1), _in_pairs(spread(scale, x.shape, -1), -2)
