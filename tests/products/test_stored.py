"""Products on stored operands give the results of their dequantized values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import DTYPES, normal

import jax_mxquant as mx
from jax_mxquant._backends.xla.dot import matvec
from products.reference import assert_close

pytestmark = [pytest.mark.sampled, pytest.mark.usefixtures("small_chunks")]


def stored(shape, format, dtype=jnp.bfloat16, **options):
    w = normal(shape, np.float64, 1) * 2.0 ** (np.arange(shape[-1]) % 97 // 32)
    w = w.astype(dtype)
    return mx.quantize(w, format, **options), oracle.float64(
        oracle.fake_quantize(w, format, **options)
    )


@pytest.mark.parametrize("seed", range(48))
def test_any_format_layout_and_number_of_tokens(seed):
    rng = np.random.default_rng(seed)
    format, axis = oracle.ALL_FORMATS[seed % 8], [-1, -2, (-2, -1)][seed % 3]
    shape = rng.choice([96, 160, 352] if seed < 32 else [33, 96, 250, 301], 2)
    options = {"block_size": int(rng.choice([8, 16, 48]))} if seed % 5 == 4 else {}
    q, w = stored(shape, format, DTYPES[seed // 8 % 3], axis=axis, **options)
    tokens = 1 if seed < 24 else rng.choice([1, 3, 70])
    x, g = (normal((tokens, length), jnp.float32, 2) for length in shape)

    def step(x, q):
        out, pullback = jax.vjp(lambda x: x @ q, x)
        return out, *pullback(g)

    assert_close(jax.jit(step)(x, q), [x @ w, g @ w.T])


@pytest.mark.parametrize("columns", [512, 3 * 544, 1040])
@pytest.mark.parametrize("axis", [-1, -2, (-2, -1)])
@pytest.mark.parametrize("format", ["e2m1", "e4m3fn", "nvfp4"])
def test_one_token_on_long_rows(format, axis, columns, monkeypatch):
    """They hold several runs, or stretches that overlap, and come in more than one chunk."""
    monkeypatch.setattr(matvec, "_MOST_BYTES", 2**16)
    q, w = stored((100, columns), format, axis=axis)
    x = normal((1, columns), jnp.float32, 2)
    assert_close(mx.einsum("mk,nk->mn", x, q), x @ w.T)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    ("subscripts", "shape", "axis"),
    [
        ("mk,khd->mhd", (96, 5, 32), 0),
        ("mhd,hdn->nm", (3, 64, 96), 1),
        ("mk,enk->men", (3, 64, 96), -1),
        ("emk,ekn->emn", (3, 96, 64), -2),
        ("mk,k->m", (9600,), 0),
        ("mk,nk->mn", (2, 9600), -1),
    ],
)
def test_any_axes_on_either_side(subscripts, shape, axis, tokens):
    (left, right), out = (subscripts.split("->")[0].split(","), subscripts.split("->")[1])
    q, w = stored(shape, "nvfp4", jnp.float32, axis=axis)
    lengths = {"m": tokens, **dict(zip(right, shape, strict=True))}
    x = normal([lengths[label] for label in left], jnp.float32)
    got = mx.einsum(subscripts, x, q), mx.einsum(f"{right},{left}->{out}", q, x)
    assert_close(got, [np.einsum(subscripts, x, w)] * 2)


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("e2m1", jnp.bfloat16),
        ("e4m3fn", jnp.float16),
        ("e5m2", jnp.float32),
        ("mxint8", jnp.float32),
    ],
)
def test_scales_at_the_ends_of_the_range(format, dtype, tokens):
    """Each weight is read alone. Only subnormal ones may be lost, as in any product on a CPU."""
    top = len(oracle.elements(format)) - 1
    codes = np.resize(
        np.uint8([1, 2, top // 2, top, 2 ** (oracle.FORMATS[format][0] - 1)]), (64, 1)
    )
    codes, x = np.repeat(codes, 64, 1), np.eye(tokens, 64, dtype=np.float32)
    product = jax.jit(lambda q: x @ q.mT)
    for byte in (0, 1, 14, 100, 112, 127, 135, 225, 240, 241, 253, 254):
        scale = np.full((64, 2), byte, np.uint8)
        got = product(mx.MXArray(oracle.pack(codes, format), scale, format, dtype=dtype))
        expected = oracle.float64(oracle.values(codes, format, scale[:, :1], dtype)).T[:tokens]
        tiny = np.abs(expected) < 2.0**-126
        np.testing.assert_array_equal(np.where(tiny, 0, got), np.where(tiny, 0, expected))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("format", ["e2m1", "e4m3fn", "nvfp4"])
def test_nan_spoils_only_the_outputs_that_read_it(format, axis, tokens):
    w, x = normal((96, 160), jnp.float32, 1), normal((tokens, 160), jnp.float32)
    w[70, 5] = np.nan
    expected = x @ oracle.fake_quantize(w, format, axis=axis).T
    assert 0 < np.isnan(expected[0]).sum() <= 32
    assert_close([jax.jit(lambda q: x @ q.mT)(mx.quantize(w, format, axis=axis))], [expected])


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(("format", "code"), [("e4m3fn", 0xFF), ("e5m2", 0x7C), ("e5m2", 0x7D)])
def test_special_codes_keep_their_meaning(format, code, tokens):
    data = np.zeros((64, 64), np.uint8)
    data[3, 9] = code
    q, x = mx.MXArray(data, np.full((64, 2), 127, np.uint8), format), np.ones((tokens, 64), "f4")
    expected = oracle.float64(data.view(f"float8_{format}")).sum(1)
    np.testing.assert_array_equal(jax.jit(lambda q: x @ q.mT)(q)[0], expected)


def test_operators_dtypes_and_two_stored_operands():
    (p, v), (q, w) = stored((40, 96), "e4m3fn"), stored((96, 160), "e2m1", axis=0)
    x = normal((3, 96), jnp.float32)
    assert_close([x @ q, jnp.asarray(x) @ q, p @ x.T, p @ x[0]], [x @ w, x @ w, v @ x.T, v @ x[0]])
    both, narrow = p @ q, x.astype(jnp.bfloat16) @ q
    assert (both.dtype, narrow.dtype) == (jnp.bfloat16, jnp.bfloat16)
    assert_close([both, narrow], [v @ w, oracle.float64(x.astype(jnp.bfloat16)) @ w], 2**-8)


def test_a_recipe_quantizes_the_other_operand():
    (q, w), x = stored((96, 160), "e2m1", axis=0), normal((3, 96), jnp.float32)
    expected = oracle.fake_quantize(x, "e4m3fn", scale_rule="rceil") @ w
    assert_close([mx.matmul(x, q, recipe=mx.MXFP8)], [expected])


def test_vmap_over_tokens_weights_or_both():
    (q, w), x = stored((3, 96, 64), "nvfp4", jnp.float32), normal((3, 64), jnp.float32)
    got = [
        jax.vmap(lambda x: q[0] @ x)(x),
        jax.vmap(lambda q: x[0] @ q.mT)(q),
        jax.vmap(mx.matmul)(q, x),
        jax.vmap(lambda row: row @ x[0])(q[0]),
    ]
    assert_close(got, [x @ w[0].T, w @ x[0], np.einsum("enk,ek->en", w, x), w[0] @ x[0]])


@pytest.mark.parametrize(
    "setting", [jax.enable_x64, jax.disable_jit, partial(jax.default_matmul_precision, "highest")]
)
@pytest.mark.parametrize("tokens", [1, 3])
def test_global_settings(setting, tokens):
    (q, w), x = stored((320, 96), "nvfp4"), normal((tokens, 96), jnp.float32)
    with setting():
        got = x @ q.mT, mx.ragged_dot(x, q[None].mT, [tokens])
    assert_close(got, [x @ w.T] * 2)
