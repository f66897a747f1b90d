"""The numerics of docs/numerics.md in NumPy float64, by search in a table of the elements.

It shares no code and no method with the package.
"""

import ml_dtypes
import numpy as np

# Those with E8M0 scales: bits, mantissa bits, smallest normal, largest
FORMATS = {
    "e4m3fn": (8, 3, 2.0**-6, 448.0),
    "e5m2": (8, 2, 2.0**-14, 57344.0),
    "e2m3": (6, 3, 1.0, 7.5),
    "e3m2": (6, 2, 0.25, 28.0),
    "e2m1": (4, 1, 1.0, 6.0),
    "e1m2": (4, 2, 1.0, 1.75),
    "mxint8": (8, 6, 1.0, 127 / 64),
}
ALL_FORMATS = (*FORMATS, "nvfp4")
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


def _maxima(x, axis, block_size):
    top = np.nan_to_num(np.abs(float64(x)), nan=np.inf, posinf=np.inf)
    for each in _axes(axis, top.ndim):
        if top.shape[each]:
            top = np.maximum.reduceat(top, np.arange(0, top.shape[each], block_size), each)
    return top


def scales(x, format, axis=-1, block_size=32, scale_rule="floor"):
    """Scale bytes. A number for `scale_rule` is the dst_type_max of scale_alg=2."""
    _, mantissa_bits, _, largest = FORMATS[format]
    top = _maxima(x, axis, block_size)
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


def noise(key_words, shape):
    """The draws of stochastic rounding, in exact integers."""

    def mix(word):
        word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
        return (word ^ word >> 13) * 0xC2B2AE35 % 2**32

    state = np.array([0x9E3779B9, 0x7F4A7C15], np.uint64)
    for word in key_words:
        state = mix(mix((state + int(word)) % 2**32))
    start, stride = state ^ state >> 16
    counters = (start + np.arange(np.prod(shape), dtype=np.uint64) * (stride | 1)) % 2**32
    return (mix(counters) >> 8 | 1).reshape(shape) / 2**24


def codes(x, format, scale, round_mode="rint", key_words=None):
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
    }.get(round_mode)
    if round_mode == "stochastic":
        # The nearest element is left with a chance equal to the distance from it.
        up = (magnitude > middle) | ((magnitude == middle) & (above % 2 == 0))
        distance = np.abs(magnitude - table[np.where(up, above, below)])
        up ^= distance > noise(key_words, x.shape) * (table[above] - table[below])
    if format == "mxint8":
        return (np.where(up, above, below) * np.where(negative, -1, 1)).astype(np.uint8)
    return (np.where(up, above, below) + negative * 2 ** (FORMATS[format][0] - 1)).astype(np.uint8)


def pack(codes, format):
    if format not in FP4:
        return codes
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def values(codes, format, scale, dtype):
    """Dequantizes finite codes, given one scale byte for each."""
    negative, index = np.divmod(codes, 2 ** (FORMATS[format][0] - 1))
    magnitude = np.abs(codes.view(np.int8) / 64) if format == "mxint8" else elements(format)[index]
    exact = magnitude * 2.0 ** (scale - 127.0)
    finite = np.minimum(exact, float(ml_dtypes.finfo(dtype).max))
    # float32 holds every such product exactly, so the cast through it rounds once.
    return np.where(scale == 255, np.nan, np.where(negative, -finite, finite)).astype(dtype)


def _encode(x, format, axis=-1, block_size=32, scale_rule="floor", **rounding):
    scale = scales(x, format, axis, block_size, scale_rule)
    each = spread(scale, x.shape, axis, block_size)
    return codes(x, format, each, **rounding), scale, each


def nvfp4(x, axis=-1, block_size=16, scale_rule=None, tensor_rank=None, **rounding):
    """Codes, scale bytes, tensor scales, and each element's whole scale. Each step is float32."""
    top, tiny, unscaled = _maxima(x, axis, block_size), 2.0**-126, np.uint8(127)
    special = np.isinf(top)
    top = np.where(special, 0, top).astype(np.float32)
    rank = tensor_rank or max(min(x.ndim, 2), x.ndim - min(_axes(axis, x.ndim)))
    peak = top.max(tuple(range(-rank, 0)), initial=0, keepdims=True)
    tensor = np.maximum(peak / np.float32(2688), np.float32(2.0**-114))
    scale = np.maximum(codes(np.where(top < tiny, 1, top / (6 * tensor)), "e4m3fn", unscaled), 1)
    whole = np.where(special, np.nan, elements("e4m3fn")[scale].astype(np.float32) * tensor)
    each = spread(whole, x.shape, axis, block_size)
    x = np.where(np.isnan(each), 0, float64(x)).astype(np.float32)
    ratio = float64(np.where(np.abs(x) < tiny, 0, x) / np.nan_to_num(each, nan=1))
    ratio = np.where(
        (ratio == 0) | (np.abs(x) < tiny), np.sign(float64(x)) * 1e-300, ratio
    )  # for "floor"
    element_codes = codes(np.copysign(ratio, x), "e2m1", unscaled, **rounding)
    return element_codes, np.where(special, 0x7F, scale).astype(np.uint8), tensor, each


def nvfp4_values(codes, each, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(over="ignore"):
        exact = values(codes, "e2m1", 127, np.float32) * each
    return np.where(np.isnan(each), np.nan, np.clip(exact, -limit, limit)).astype(dtype)


def quantize(x, format, **options):
    """The leaves of an MXArray: elements and scales as bytes, and any tensor scale."""
    if format != "nvfp4":
        element_codes, scale, _ = _encode(x, format, **options)
        return pack(element_codes, format), scale
    element_codes, scale, tensor, _ = nvfp4(x, **options)
    blocked = _axes(options.get("axis", -1), x.ndim)
    lines = [1 if axis in blocked else length for axis, length in enumerate(x.shape)]
    return pack(element_codes, "e2m1"), scale, np.broadcast_to(tensor, lines)


def fake_quantize(x, format, dtype=None, **options):
    if format == "nvfp4":
        element_codes, *_, each = nvfp4(x, **options)
        return nvfp4_values(element_codes, each, dtype or x.dtype)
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


def hadamard(size):
    """Entry (i, j) is -1 to the number of bits that i and j share, with some rows flipped."""
    flipped = [0, 1, 2, 5, 6, 9, 10, 13, 14, 15, 16, 19, 25, 27, 29, 30]
    signs = [[(i & j).bit_count() + (i in flipped) for j in range(size)] for i in range(size)]
    return (-1.0) ** np.array(signs)
