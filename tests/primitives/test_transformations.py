import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from support import assert_same_bytes, normal, rough, skip_if_refused

import jax_mxquant as mx

pytestmark = pytest.mark.sampled

FUNCTIONS = {
    "dynamic_block_mx_quant": {},
    "dynamic_mx_quant": {"axis": 0},
    "quantize": {"axis": (0, 1)},
    "fake_quantize": {"axis": 0},
}


CASES = [(name, "e2m1") for name in FUNCTIONS]
CASES += [("quantize", "nvfp4"), ("fake_quantize", "nvfp4"), ("quantize", "mxint8")]


@pytest.fixture(params=CASES, ids="-".join)
def pair(request):
    """A function of a matrix, and its oracle."""

    name, format = request.param

    def of(module):
        return lambda x, **more: getattr(module, name)(x, format, **FUNCTIONS[name], **more)

    return of(mx), of(oracle)


def stacked(results):
    return jax.tree.map(lambda *each: np.stack(each), *results)


def test_nested_vmap_over_any_axes(pair, backend):
    function, reference = pair
    x = rough((40, 2, 66, 3))
    mapped = jax.vmap(jax.vmap(partial(function, backend=backend), 1), 3)
    expected = stacked([stacked([reference(x[:, j, :, i]) for j in range(2)]) for i in range(3)])
    with skip_if_refused(backend):
        assert_same_bytes(jax.jit(mapped)(x), expected)
    program = str(jax.make_jaxpr(mapped)(x))
    assert len(re.findall(r"= \w*mx_\w+\[", program)) == 1
    assert not re.search("scan|while", program)


def test_scan(pair):
    function, reference = pair
    x = rough((3, 40, 66))
    assert_same_bytes(lax.map(function, x), stacked([reference(each) for each in x]))


def test_eval_shape(pair):
    x = normal((40, 66))
    types, results = (jax.tree.leaves(each) for each in (jax.eval_shape(pair[0], x), pair[0](x)))
    assert [(t.shape, t.dtype) for t in types] == [(r.shape, r.dtype) for r in results]


def test_abstract_array_has_its_attributes():
    q = jax.eval_shape(lambda x: mx.quantize(x, "e2m1"), normal((4, 65)))
    assert (q.shape, q.nbytes, q.scale.dtype) == ((4, 65), 4 * 36, jnp.float8_e8m0fnu)
    assert mx.MXArray(q.data, q.scale, "e2m1", shape=q.shape).shape == q.shape


@pytest.mark.parametrize(
    "setting",
    [
        jax.disable_jit,
        jax.enable_x64,
        partial(jax.numpy_dtype_promotion, "standard"),
        partial(jax.debug_nans, True),
    ],
)
def test_global_settings(pair, setting):
    x = normal((40, 66))
    with setting():
        assert_same_bytes(pair[0](x), pair[1](x))


@pytest.mark.parametrize("dimensions", ["40, 66", "m, 66", "m, 2 * n"])
def test_export(pair, dimensions):
    function, reference = pair
    x = rough((40, 66))
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape(dimensions), x.dtype)
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])(argument)
    assert_same_bytes(jax.export.deserialize(exported.serialize()).call(x), reference(x))


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1", "mxint8", "nvfp4"])
def test_export_there_and_back_with_symbolic_shapes(format):
    def there_and_back(x):
        return mx.dequantize(mx.quantize(x, format).mT).mT

    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 32 * n"), jnp.bfloat16)
    x = normal((3, 6, 96))
    got = jax.export.export(jax.jit(there_and_back))(argument).call(x)
    assert_same_bytes(got, oracle.fake_quantize(x, format))


def test_a_symbolic_fp4_axis_needs_a_known_parity():
    def export(dimension):
        argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape(dimension), jnp.bfloat16)
        return jax.export.export(jax.jit(lambda x: mx.quantize(x, "e2m1")))(argument)

    x = normal((41,))
    assert_same_bytes(mx.dequantize(export("2 * n + 1").call(x)), oracle.fake_quantize(x, "e2m1"))
    with pytest.raises(ValueError, match="must be known to be even or odd"):
        export("n")


def test_arrays_go_through_jit_vmap_and_scan():
    x = normal((3, 4, 33))
    q, expected = mx.quantize(x, "e2m1"), oracle.fake_quantize(x, "e2m1")
    for function in (
        jax.jit(mx.dequantize),
        jax.vmap(mx.dequantize, 1, 1),
        partial(lax.map, mx.dequantize),
    ):
        assert_same_bytes(function(q), expected)


def test_vmap_over_the_elements_alone():
    data, scale = np.arange(48, dtype=np.uint8).reshape(3, 16), np.uint8([128])
    got = jax.vmap(lambda data: mx.dequantize(mx.MXArray(data, scale, "e2m3")))(data)
    assert_same_bytes(got, oracle.values(data, "e2m3", scale, jnp.bfloat16))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_straight_through_gradient(wrap):
    x, weights = jnp.float32([1, 500, -3]), jnp.float32([1e-4, 0.3, 1000])
    fake = wrap(lambda x: mx.fake_quantize(x, "e4m3fn"))
    np.testing.assert_array_equal(jax.grad(lambda x: fake(x) @ weights)(x), weights)
    np.testing.assert_array_equal(jax.jvp(fake, (x,), (weights,)), [[1, 448, -3], weights])
    np.testing.assert_array_equal(jax.hessian(lambda x: fake(x) @ fake(x))(x), 2 * np.eye(3))


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1", "mxint8", "nvfp4"])
def test_stored_codes_have_no_gradient(format):
    def through_array(x):
        return mx.dequantize(mx.quantize(x, format)).sum()

    def through_operator(x):
        return (
            mx.dynamic_block_mx_quant(x, "e4m3fn" if format == "e4m3fn" else "e2m1")[0]
            .astype(float)
            .sum()
        )

    x = normal((2, 32), jnp.float32)
    for function in through_array, through_operator:
        with pytest.raises(TypeError, match=r"fake_quantize.*stop_gradient"):
            jax.grad(function)(x)
    gradient = jax.jit(jax.grad(lambda x: through_array(lax.stop_gradient(x)) + x.sum()))(x)
    np.testing.assert_array_equal(gradient, 1)


def test_fp8_elements_and_scales_have_no_gradient():
    q = mx.quantize(normal((2, 32)), "e4m3fn")
    for function, argument in [
        (mx.dequantize, q),
        (lambda q: mx.dequantize(q.mT), q),
        (lambda scale: mx.dequantize(mx.MXArray(q.data, scale, q.format)), q.scale),
    ]:
        with pytest.raises(TypeError, match=r"fake_quantize.*stop_gradient"):
            jax.vjp(function, argument)
