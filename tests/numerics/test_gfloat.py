"""An outside check: gfloat's rounding gives the same values."""

import gfloat
import numpy as np
import oracle
import pytest
from gfloat import formats
from support import normal

import jax_mxquant as mx

GFLOAT_FORMATS = {
    "e4m3fn": formats.format_info_mxfp8_e4m3,
    "e5m2": formats.format_info_mxfp8_e5m2,
    "e2m3": formats.format_info_mxfp6_e2m3,
    "e3m2": formats.format_info_mxfp6_e3m2,
    "e2m1": formats.format_info_mxfp4_e2m1,
    "mxint8": formats.format_info_mxint8,
}
GFLOAT_MODES = {
    "rint": gfloat.RoundMode.TiesToEven,
    "round": gfloat.RoundMode.TiesToAway,
    "floor": gfloat.RoundMode.TowardNegative,
}


@pytest.mark.parametrize("format", GFLOAT_FORMATS)
@pytest.mark.parametrize("round_mode", GFLOAT_MODES)
def test_same_values(format, round_mode):
    x = normal((40, 32)) * np.exp2(np.arange(-60, 60, 3))[:, None].astype("bfloat16")
    expected = [
        gfloat.quantize_block(
            GFLOAT_FORMATS[format], row, gfloat.compute_scale_amax, GFLOAT_MODES[round_mode]
        )
        for row in oracle.float64(x)
    ]
    if format == "mxint8":  # gfloat also rounds to -128, where we stop at -127.
        scale = 2.0 ** (oracle.scales(x, format) - 127.0)
        expected = np.maximum(expected, -127 / 64 * scale)
    got = mx.fake_quantize(x, format, round_mode=round_mode)
    np.testing.assert_array_equal(oracle.float64(got), expected)
