from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import DTYPES, assert_same_bytes, normal, rough, skip_if_refused

import jax_mxquant as mx

pytestmark = pytest.mark.sampled

quantize = partial(mx.quantize, round_mode="stochastic")
fake_quantize = partial(mx.fake_quantize, round_mode="stochastic")


def coin_flips(key, shape=(512, 512)):
    """1 or -1 for each element of an array that lies halfway between two codes."""
    return 2 * oracle.float64(fake_quantize(jnp.full(shape, 2.5), "e2m1", key=key)) - 5


def assert_uncorrelated(one, other):
    assert abs(np.mean(one * other)) < 5 / np.sqrt(one.size)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_each_element_becomes_a_neighbour(format):
    x = rough((64, 100), DTYPES[len(format) % 3], seed=3)
    got = oracle.float64(fake_quantize(x, format, key=jax.random.key(0)))
    low, high = (
        oracle.float64(oracle.fake_quantize(x, format, round_mode=mode))
        for mode in ("toward zero", "away from zero")
    )
    np.testing.assert_array_equal(np.where(got == high, low, got), low)
    assert (got != low).any()
    assert (got != high).any()


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_unbiased(format):
    table, draws = oracle.elements(format), 40_000
    # Each value lies the given fraction of the way from one code to the next.
    lower = np.resize([0, 1, len(table) // 2, len(table) - 2], 31)
    fraction = np.resize([0.5, 0.01, 0.3, 0.0, 0.99, 0.75, 0.125], 31)
    step, sign = table[lower + 1] - table[lower], np.resize([1, 1, -1], 31)
    row = np.float32([*sign * (table[lower] + fraction * step), table[-1]])
    got = fake_quantize(np.tile(row, (draws, 1)), format, key=jax.random.key(1))
    bias = oracle.float64(got).mean(0) - row
    assert (np.abs(bias[:31]) <= 5 * step * np.sqrt(fraction * (1 - fraction) / draws)).all()


@pytest.mark.parametrize("seed", range(4))
def test_no_correlation_between_neighbours(seed):
    flips = coin_flips(jax.random.key(seed))
    assert_uncorrelated(flips, 1)
    for lag in (1, 2, 3, 16, 32, 511, 512, 513, 1024, 2**16):
        assert_uncorrelated(flips, np.roll(flips, lag))
    assert_uncorrelated(flips * np.roll(flips, 1), np.roll(flips * np.roll(flips, 1), 512))
    # No frequency stands out: the powers of white noise are exponential.
    assert np.max(np.abs(np.fft.rfft(flips.ravel())) ** 2) / flips.size < np.log(flips.size) + 8


def test_no_correlation_between_steps():
    base = jax.random.key(0)
    keys = [*map(jax.random.key, range(3)), *(jax.random.fold_in(base, step) for step in range(3))]
    flips = [coin_flips(key) for key in keys]
    for i, one in enumerate(flips):
        for other in flips[:i]:
            # This is their correlation at every offset.
            spectrum = np.fft.rfft(one.ravel()) * np.fft.rfft(other.ravel()).conj()
            assert np.abs(np.fft.irfft(spectrum)).max() < 6.5 * np.sqrt(one.size)


def test_unbiased_over_keys_at_each_place():
    keys = jax.vmap(jax.random.key)(jnp.arange(20_000))
    got = jax.vmap(lambda key: fake_quantize(jnp.full(8, 2.25), "e2m1", key=key))(keys)
    np.testing.assert_allclose(np.mean(got, 0), 2.25, atol=5 * np.sqrt(0.1875 / 20_000))


def test_no_correlation_between_shards():
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    x = jax.device_put(np.full((512, 512), 2.5, np.float32), jax.NamedSharding(mesh, jax.P("data")))
    flips = 2 * oracle.float64(fake_quantize(x, "e2m1", key=jax.random.key(0))) - 5
    for shift in (128, 256):
        assert_uncorrelated(flips, np.roll(flips, shift, 0))


@pytest.mark.parametrize(
    ("shape", "axis", "format"),
    [
        ((3, 40, 300), -1, "e4m3fn"),
        ((2, 8, 64), -1, "e2m1"),
        ((2, 40, 3, 6), -3, "e2m1"),
        ((2, 40, 35), (-2, -1), "e5m2"),
    ],
)
def test_one_key_gives_the_same_bytes_everywhere(shape, axis, format, backend):
    x, keys = normal(shape), jax.random.split(jax.random.key(0), shape[0])
    run = partial(quantize, format=format, axis=axis)
    with skip_if_refused(backend):
        assert_same_bytes(run(x, key=keys[0], backend=backend), run(x, key=keys[0], backend="xla"))
    mapped = jax.vmap(lambda x, key: run(x, key=key, backend=backend))(x, keys)
    for i, key in enumerate(keys):
        assert_same_bytes(mapped[i], run(x[i], key=key, backend="xla"))


def test_every_function_rounds_alike():
    x, key = normal((3, 40, 35)), jax.random.key(7)
    rows, columns = (quantize(x, "e2m1", axis=axis, key=key) for axis in (-1, -2))
    assert_same_bytes(
        mx.quantize_dual(x, "e2m1", round_mode="stochastic", key=key), [rows, columns]
    )
    assert_same_bytes(fake_quantize(x, "e2m1", key=key), mx.dequantize(rows))
    assert_same_bytes(quantize(x, "e2m1", key=jax.random.PRNGKey(7)), rows)
    shared = jax.vmap(lambda x: quantize(x, "e2m1", key=key))(x)
    assert_same_bytes(shared[2], quantize(x[2], "e2m1", key=key))


def test_gradient_is_straight_through():
    gradient = jax.grad(lambda x: fake_quantize(x, "e2m1", key=jax.random.key(0)).sum())
    np.testing.assert_array_equal(jax.jit(gradient)(normal((40,), jnp.float32)), 1)


def test_a_key_is_required_and_refused():
    with pytest.raises(ValueError, match="needs a key"):
        quantize([1.0], "e2m1")
    with pytest.raises(ValueError, match=r"key goes only with .* got round_mode='rint'"):
        mx.quantize([1.0], "e2m1", key=jax.random.key(0))
    for key in (0, jax.random.split(jax.random.key(0)), jnp.zeros(2)):
        with pytest.raises(ValueError, match="key must be a single key"):
            quantize([1.0], "e2m1", key=key)


@pytest.mark.parametrize("format", oracle.ALL_FORMATS)
def test_the_bytes_for_a_key_are_those_of_the_oracle(format):
    x, key = rough((3, 40, 35), jnp.float32), jax.random.key(7)
    options = {"round_mode": "stochastic", "key_words": np.asarray(jax.random.key_data(key))}
    assert_same_bytes(quantize(x, format, key=key), oracle.quantize(x, format, **options))
    assert_same_bytes(fake_quantize(x, format, key=key), oracle.fake_quantize(x, format, **options))
