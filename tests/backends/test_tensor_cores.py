"""What we hand to `scaled_dot`, computed on the CPU by that function's own definition."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import P
from products.reference import KEY, RECIPES, assert_close, products, reference
from support import lowered, make_mesh, normal

import jax_mxquant as mx
from jax_mxquant import _compat
from jax_mxquant._backends import choice

pytestmark = [
    pytest.mark.sampled,
    pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs jax 0.12"),
]
HOPPER, BLACKWELL = 9.0, 10.0


@pytest.fixture(scope="module", autouse=True)
def as_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        kernel = dataclasses.replace(choice.KERNELS["gpu"], platforms=("cpu",), automatic=False)
        patch.setitem(choice.KERNELS, "stand-in", kernel)
        jax.clear_caches()
        yield
    jax.clear_caches()


def run(capability, function, *operands):
    """The result, and how many products were `scaled_dot`s."""
    target = _compat.target
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compat, "target", lambda ctx: target(ctx)._replace(capability=capability))
        program = jax.jit(function).lower(*operands)
    return program.compile()(*operands), program.as_text().count('composite "xla.scaled_dot"')


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("labels", "lengths"),
    [("mk kn mn k", (70, 40, 34)), ("bmk nk bmn k", (40, 64, 32)), ("bmk bkn bmn k", (32, 32, 8))],
)
def test_a_step_on_blackwell(recipe, labels, lengths):
    left, right, out, _ = labels.split()
    lengths = dict(zip("mknb", (*lengths, 2), strict=True))
    x, w, g = (normal([lengths[c] for c in own], jnp.float32) for own in (left, right, out))
    layer = partial(mx.einsum, f"{left},{right}->{out}", recipe=RECIPES[recipe], key=KEY)
    got, count = run(BLACKWELL, partial(products, layer), x, w, g)
    expected, _ = run(BLACKWELL, partial(products, partial(layer, backend="xla")), x, w, g)
    if recipe != "nvfp4" or "b" not in labels:  # The oracle takes each matrix's tokens apart.
        expected = reference(x, w, g, labels, RECIPES[recipe])
    assert count == 3
    assert_close(got, expected)


def test_a_step_on_hopper_gains_nothing():
    x = normal((64, 64))
    assert run(HOPPER, partial(products, mx.matmul), x, x, x)[1] == 0


@pytest.mark.parametrize("format", ["e2m1", "e5m2"])
@pytest.mark.parametrize(
    ("subscripts", "axis"), [("mk,nk->mn", -1), ("mk,kn->mn", -2), ("mk,kn->nm", (0, 1))]
)
@pytest.mark.parametrize("depth", [64, 40])
def test_a_stored_weight(format, subscripts, axis, depth):
    x, w = normal((3, depth)), normal((34, depth) if axis == -1 else (depth, 34), seed=1)
    data, scale = oracle.quantize(w, format, axis=axis)
    values = oracle.float64(oracle.fake_quantize(w, format, axis=axis))
    # Other tools leave the elements of a NaN block as they are.
    scale[-1, -1] = 255
    values[oracle.spread(scale, w.shape, axis) == 255] = np.nan
    q = mx.MXArray(data, scale, format, axis=axis)
    got, count = run(HOPPER, partial(mx.einsum, subscripts, preferred_element_type="float32"), x, q)
    assert count == 1
    assert_close([got], [np.einsum(subscripts, oracle.float64(x), values)])


@pytest.mark.parametrize(
    ("x", "options", "capability"),
    [
        (normal((3, 64), jnp.float32), {"format": "e2m1"}, BLACKWELL),
        (normal((3, 64), jnp.float16), {"format": "e2m1"}, HOPPER),
        (normal((3, 64)), {"format": "nvfp4"}, BLACKWELL),
        (normal((3, 64)), {"format": "e3m2"}, BLACKWELL),
        (normal((3, 64)), {"format": "e2m1", "axis": 0}, BLACKWELL),
        (normal((3, 64)), {"format": "e2m1", "block_size": 16}, BLACKWELL),
        (normal((3, 64)), {"format": "e2m1"}, 8.0),
    ],
)
def test_what_scaled_dot_would_get_wrong(x, options, capability):
    w = normal((34, 64), seed=1)
    product = partial(mx.einsum, "mk,nk->mn", preferred_element_type="float32")
    got, count = run(capability, product, x, mx.quantize(w, **options))
    assert count == 0
    assert_close([got], [np.inner(*map(oracle.float64, (x, oracle.fake_quantize(w, **options))))])


def test_tensor_scales_that_differ_along_the_sum():
    x, w = (
        normal((3, 2, 32), jnp.float32),
        normal((2, 32, 8), jnp.float32) * np.float32([[[1]], [[9]]]),
    )
    product = partial(mx.einsum, "mhd,hdn->mn", recipe=mx.NVFP4)
    assert run(BLACKWELL, product, x, w)[1] == 0


def test_on_a_mesh():
    x, w, g = (normal(shape, jnp.float32) for shape in [(64, 96), (96, 64), (64, 64)])
    with jax.set_mesh(make_mesh("explicit")):
        operands = jax.device_put((x, w, g), (P("a"), P(None, "b"), P("a", "b")))
        got, count = run(BLACKWELL, partial(products, mx.matmul), *operands)
    assert count == 3
    assert_close(got, reference(x, w, g, "mk kn mn k", mx.MXFP8))


def test_the_gpu_backend_quantizes_with_the_kernel():
    x, w = normal((64, 256)), normal((256, 256))
    for backend, count in [("gpu", 2), (None, 0)]:
        layer = mx.autocast(lambda w, x: x @ w, backend=backend)
        assert lowered(layer, w, x, platform="cuda").count("custom_call @mosaic_gpu") == count
    with pytest.raises(ValueError, match="runs on the platform 'cuda' alone"):
        mx.matmul(x, mx.quantize(w, "e2m1"), backend="gpu")


@pytest.mark.parametrize(
    ("subscripts", "axis"), [("mk,nk->mn", -1), ("bk,knb->nb", 0), ("hk,khn->n", (0, 2))]
)
def test_one_token_elsewhere_than_on_a_cpu(subscripts, axis):
    """A program for several platforms has no loops of the CPU's."""
    lengths = {"m": 1, "b": 3, "k": 40, "n": 7, "h": 2}
    x, w = (
        normal([lengths[c] for c in own], jnp.float32)
        for own in subscripts.split("->")[0].split(",")
    )
    q = mx.quantize(w, "nvfp4", axis=axis)
    program = jax.export.export(jax.jit(partial(mx.einsum, subscripts)), platforms=["cpu", "cuda"])(
        x, q
    )
    assert "dot_general" not in program.mlir_module()
    expected = np.einsum(subscripts, x, oracle.fake_quantize(w, "nvfp4", axis=axis))
    assert_close([program.call(x, q)], [expected])
