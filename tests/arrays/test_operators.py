import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import DTYPES, as_bytes, assert_same_bytes, normal, rough, skip_if_refused

import jax_mxquant as mx

pytestmark = pytest.mark.sampled

TILES, AXIS = mx.dynamic_block_mx_quant, mx.dynamic_mx_quant


def test_the_manuals_example(backend):
    x = jnp.array([[0, 8, 64, 512]], jnp.bfloat16)
    y, scale1, scale2 = TILES(x, "e4m3fn", backend=backend)
    assert (y.dtype, scale1.dtype, scale2.dtype) == (jnp.float8_e4m3fn, *[jnp.float8_e8m0fnu] * 2)
    assert as_bytes(y).tolist() == [[0, 72, 96, 120]]
    assert as_bytes(scale1).tolist() == [[[128, 0]]]
    assert as_bytes(scale2).tolist() == [[[128, 0]] * 4]


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("operator", [TILES, AXIS])
def test_any_shape_and_options(operator, seed, backend):
    rng = np.random.default_rng(seed)
    format = oracle.VENDOR_FORMATS[seed % 4]
    leading = rng.integers(1, 4, rng.integers(3))
    shape = [*leading, *rng.choice([1, 31, 32, 64, 65, 96, 130, 300], 2)]
    options = {}
    if format in oracle.FP4:
        shape[-1] += shape[-1] % 2
        options["round_mode"] = str(rng.choice(oracle.ROUND_MODES))
    if format == "e2m1" and seed > 4:
        options |= {"scale_alg": 2, "dst_type_max": [0, 6, 7][seed % 3]}
    if operator is AXIS:
        options["axis"] = int(rng.integers(-len(shape), len(shape)))
        if seed % 5 == 3 and "scale_alg" not in options:
            options["block_size"] = int(rng.choice([64, 96, 1024]))
        if format not in oracle.FP4:
            options["scale_alg"] = int(rng.integers(2))
    x = rough(tuple(shape), DTYPES[seed % 3], seed)
    with skip_if_refused(backend):
        got = operator(x, format, backend=backend, **options)
    assert_same_bytes(got, getattr(oracle, operator.__name__)(x, format, **options))


@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (0, 3, 40), (0, 0)])
@pytest.mark.parametrize("format", ["e4m3fn", "e2m1"])
def test_empty_arrays(shape, format):
    x = normal(shape)
    assert_same_bytes(TILES(x, format), oracle.dynamic_block_mx_quant(x, format))
    assert_same_bytes(AXIS(x, format, axis=-2), oracle.dynamic_mx_quant(x, format, axis=-2))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        (
            "e4m3fn",
            ["E4M3FN", "float8_e4m3fn", "MXFP8", 36, jnp.float8_e4m3fn, jnp.dtype("float8_e4m3fn")],
        ),
        ("e5m2", ["FLOAT8_E5M2", np.int64(35), jnp.float8_e5m2]),
        ("e2m1", ["FLOAT4_E2M1", "mxfp4", 40, jnp.float4_e2m1fn]),
        ("e1m2", ["float4_e1m2", 41]),
    ],
)
def test_format_spellings(name, spellings):
    x = normal((2, 32))
    for spelling in spellings:
        assert_same_bytes(AXIS(x, spelling, round_mode=None), oracle.dynamic_mx_quant(x, name))


@pytest.mark.parametrize(
    ("operator", "shape", "dst_type", "options", "message"),
    [
        (TILES, (32,), "e4m3fn", {}, "x must have rank 2 or more; got rank 1"),
        (AXIS, (), "e4m3fn", {}, "x must have rank 1 or more; got rank 0"),
        (AXIS, (2, 32), "e4m3fn", {"axis": 2}, "axis must be an integer from -2 to 1 .* got 2"),
        (AXIS, (2, 32), "e4m3fn", {"axis": (0, 1)}, r"axis must .* got \(0, 1\)"),
        *(
            (AXIS, (2, 32), "e4m3fn", {"block_size": size}, f"block_size must .* 1024; got {size}")
            for size in (0, 16, 48, 1056, 32.0)
        ),
        *(
            (operator, (2, 32), dst_type, options, message)
            for operator in (TILES, AXIS)
            for dst_type, options, message in [
                ("e2m3", {}, "dst_type must be one of 'e4m3fn', .* got 'e2m3'"),
                (37, {}, "dst_type must .* got 37"),
                (jnp.int8, {}, "dst_type must .* got .*int8"),
                (["e2m1"], {}, r"dst_type must .* got \['e2m1'\]"),
                ("e5m2", {"round_mode": "floor"}, "round_mode must be 'rint' .* got 'floor'"),
                ("e2m1", {"round_mode": "stochastic"}, "round_mode must .* got 'stochastic'"),
                ("e4m3fn", {"scale_alg": 2}, "scale_alg must .* got 2"),
                ("e2m1", {"scale_alg": 1}, "scale_alg must be one of 0, 2 .* got 1"),
                ("e1m2", {"scale_alg": 2}, "scale_alg must be 0 .* got 2"),
                ("e2m1", {"dst_type_max": 6.0}, "dst_type_max must be 0 .* got 6.0"),
                ("e2m1", {"scale_alg": 2, "dst_type_max": 8}, "dst_type_max .* 0, 6, 7 .* got 8"),
                ("e2m1", {"backend": "tpu"}, "backend must be one of None, 'xla', .* got 'tpu'"),
            ]
        ),
        (TILES, (2, 32), "e4m3fn", {"scale_alg": 1}, "scale_alg must be 0 .* got 1"),
        (AXIS, (2, 64), "e2m1", {"scale_alg": 2, "block_size": 64}, "block_size=64; got 2"),
        (TILES, (2, 33), "e2m1", {}, r"last axis of x must be even .* \(2, 33\)"),
        (AXIS, (2, 33), "e1m2", {"axis": 0}, r"last axis of x must be even .* \(2, 33\)"),
    ],
)
def test_refusals(operator, shape, dst_type, options, message):
    with pytest.raises(ValueError, match=message):
        operator(normal(shape), dst_type, **options)


@pytest.mark.parametrize("function", [TILES, AXIS, mx.quantize, mx.fake_quantize, mx.error_report])
@pytest.mark.parametrize(
    "x", [np.ones((2, 32), np.int32), np.ones((2, 32), "float8_e5m2"), "x", None]
)
def test_other_input_types_are_refused(function, x):
    with pytest.raises(TypeError, match="x must be an array of float16, bfloat16 or float32; got"):
        function(x, "e4m3fn")


def test_lists_and_float64_become_float32():
    x = normal((2, 32), np.float64)
    expected = oracle.dynamic_block_mx_quant(x.astype(np.float32), "e4m3fn")
    assert_same_bytes(TILES(x, "e4m3fn"), expected)
    assert_same_bytes(TILES(x.tolist(), "e4m3fn"), expected)
    with jax.enable_x64():
        assert_same_bytes(TILES(x.tolist(), "e4m3fn"), expected)
        with pytest.raises(TypeError, match="got float64"):
            TILES(x, "e4m3fn")
