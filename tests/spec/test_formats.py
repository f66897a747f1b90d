"""A new format is data alone, within the bounds that docs/development.md gives."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import normal, rough

import jax_mxquant as mx
from jax_mxquant._spec import formats
from jax_mxquant._spec.formats import Element, ElementKind, Format, ScaleKind

NEW = [
    Format("mxint4", Element(4, 2, 0, 1.75, kind=ElementKind.INTEGER)),
    Format("e2m2", Element(5, 2, 0, 7.0)),
    Format("e3m4", Element(8, 4, -2, 31.0)),
    Format("e4m1", Element(6, 1, -6, 384.0)),
]


def add(format, monkeypatch):
    monkeypatch.setitem(formats._SPELLINGS, format.name, format)
    monkeypatch.setattr(formats.as_format, "__defaults__", ("format", (format,)))


@pytest.mark.parametrize("format", NEW, ids=str)
def test_a_new_element(format, monkeypatch):
    add(format, monkeypatch)
    bits, mantissa_bits, min_exponent, largest, *_ = format.element
    row = bits, mantissa_bits, 2.0**min_exponent, largest
    monkeypatch.setitem(oracle.FORMATS, format.name, row)
    x = rough((40, 70), jnp.float32)
    for got in mx.fake_quantize(x, format.name), mx.dequantize(mx.quantize(x, format.name)):
        np.testing.assert_array_equal(got, oracle.fake_quantize(x, format.name))
    w, x = normal((128, 256), jnp.float32), normal((256,), jnp.float32, 1)
    expected = oracle.fake_quantize(w, format.name) @ x
    np.testing.assert_allclose(mx.quantize(w, format.name) @ x, expected, atol=1e-4)


def test_a_new_element_under_e4m3_scales(monkeypatch):
    add(Format("nvint4", NEW[0].element, ScaleKind.E4M3, block_size=16), monkeypatch)
    x = np.float32([784, -448, 160, 50, *[0] * 12, 7, -2.4])
    q = mx.quantize(x, "nvint4")
    assert (q.tensor_scale, oracle.float64(q.scale).tolist()) == (1, [448, 4])
    np.testing.assert_array_equal(mx.dequantize(q), [784, -448, 112, 0, *[0] * 12, 7, -2])
