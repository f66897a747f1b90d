import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import block, normal

import jax_mxquant as mx

pytestmark = pytest.mark.sampled


def reference(x, format, **options):
    before = oracle.float64(x)
    after = oracle.float64(oracle.fake_quantize(x, format, **options))
    axis = options.get("axis", -1)
    if format == "nvfp4":
        clipped = np.abs(x.astype(np.float32)) / oracle.nvfp4(x, axis)[3] > 6
    else:
        scale = oracle.scales(x, format, axis, scale_rule=options.get("scale_rule", "floor"))
        limit = oracle.FORMATS[format][3] * 2.0 ** (oracle.spread(scale, x.shape, axis) - 127.0)
        clipped = np.abs(before) > limit
    noise = np.sum((before - after) ** 2)
    return [
        10 * np.log10(np.sum(before**2) / noise) if noise else np.inf,
        np.abs(before - after).max(),
        np.mean(clipped),
        np.mean((before != 0) & (after == 0)),
    ]


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("e4m3fn", {}),
        ("e2m1", {"axis": (0, 1), "scale_rule": "rceil"}),
        ("e1m2", {"axis": 0, "round_mode": "floor"}),
        ("mxint8", {}),
        ("nvfp4", {}),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "std"),
    [
        (jnp.float16, 1e-5),
        (jnp.float16, 1e4),
        (jnp.bfloat16, 1),
        (jnp.bfloat16, 1e-39),
        *((jnp.float32, std) for std in (1e-41, 1e-25, 1e12, 1e25, 5e37)),
    ],
)
def test_against_the_oracle(format, options, dtype, std):
    x = normal((50, 300), dtype, std=std)
    got = oracle.float64(mx.error_report(x, format, **options))
    expected = reference(x, format, **options)
    assert got[0] == pytest.approx(expected[0], abs=1e-3)
    np.testing.assert_allclose(got[1:], expected[1:], rtol=1e-6)


@pytest.mark.parametrize(
    ("large", "small"), [(2.0**127, 1.3e-30), (2.0**127, 1.3), (2.0**127, 1.3e20), (448, 1e-40)]
)
def test_errors_far_below_the_largest_value(large, small):
    x = block([large, small], jnp.float32)
    np.testing.assert_allclose(mx.error_report(x, "e4m3fn"), reference(x, "e4m3fn"), rtol=1e-6)


@pytest.mark.parametrize("x", [np.zeros((3, 40)), np.ones(7), np.zeros((0, 3))])
def test_no_error(x):
    np.testing.assert_array_equal(mx.error_report(x, "e2m1"), [np.inf, 0, 0, 0])


def test_nan_shows():
    np.testing.assert_array_equal(mx.error_report([np.inf, 1], "e2m1"), [np.nan, np.nan, 0, 0])


def test_printing_jit_and_vmap():
    x = jnp.float32([[7, 0.125, 1, 0], [1, 1, 1, 1]])
    report = jax.jit(lambda x: mx.error_report(x, "e2m1"))
    assert (
        str(report(x[0]))
        == "ErrorReport(sqnr_db=16.92, max_error=1, clipped=25.000%, flushed=25.000%)"
    )
    assert "sqnr_db=[16.92 inf]" in str(jax.vmap(report)(x))


def test_can_be_logged_from_a_loss():
    gradient, report = jax.grad(lambda x: (x.sum(), mx.error_report(x, "e2m1")), has_aux=True)(
        jnp.float32([7])
    )
    assert (gradient, report.max_error) == (1, 1)


@pytest.mark.parametrize("large", [1.0, 2.0**60, 2.0**126])
@pytest.mark.parametrize("small", [1e-45, 1e-40, 1.3e-38, 1.3e-30, 0.7])
@pytest.mark.parametrize("shape", [(2, 32), (64,)])
def test_a_tiny_error_beside_a_block_without_one(large, small, shape):
    x = np.repeat(np.float32([large, small]), 32).reshape(shape)
    got = oracle.float64(mx.error_report(x, "e2m1"))
    expected = reference(x, "e2m1")
    assert got[0] == pytest.approx(expected[0], abs=1e-3)
    np.testing.assert_allclose(got[1:], expected[1:], rtol=1e-6)
