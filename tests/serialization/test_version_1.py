"""What users stored with format version 1 opens with the same values."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import assert_same_bytes

import jax_mxquant as mx
from jax_mxquant import checkpoint
from serialization.write_fixtures import ARRAYS, X, make_recipe

HERE = Path(__file__).parent


def unpickled(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


def fresh_arrays():
    return {name: mx.quantize(x, format, **more) for name, (x, format, more) in ARRAYS.items()}


def restored_by_leaf():
    """As Orbax does: each leaf is found by its key, and must have the target's type."""
    stored = unpickled("leaves")

    def restore(path, target):
        leaf = stored.pop(jax.tree_util.keystr(path))
        assert (leaf.shape, leaf.dtype) == (target.shape, target.dtype)
        return jnp.asarray(leaf)

    arrays = jax.tree.map_with_path(restore, jax.eval_shape(fresh_arrays))
    assert not stored
    return arrays


@pytest.mark.parametrize(
    "restore",
    [
        lambda: unpickled("arrays"),
        lambda: jax.tree.unflatten(*unpickled("flattened")[::-1]),
        restored_by_leaf,
    ],
)
def test_arrays(restore):
    arrays = restore()
    assert jax.tree.structure(arrays) == jax.tree.structure(fresh_arrays())
    for name, (x, format, options) in ARRAYS.items():
        assert_same_bytes(mx.dequantize(arrays[name]), oracle.fake_quantize(x, format, **options))


def test_recipe_report_and_functions():
    assert unpickled("recipe") == make_recipe()
    assert hash(unpickled("recipe")) == hash(make_recipe())
    report = "ErrorReport(sqnr_db=16.92, max_error=1, clipped=25.000%, flushed=25.000%)"
    assert str(unpickled("report")) == report
    product, *others = unpickled("functions")
    assert (product.func, product.keywords) == (mx.dot_general, {"recipe": mx.MXFP4})
    assert others == [mx.quantize, mx.dynamic_mx_quant]


def test_exported_program():
    exported = jax.export.deserialize(bytearray((HERE / "program.exported").read_bytes()))
    x, q, report = exported.call(fresh_arrays()["ragged"])
    expected = oracle.fake_quantize(ARRAYS["ragged"][0], "e2m1")
    assert_same_bytes([x, mx.dequantize(q)], [expected, oracle.fake_quantize(expected, "e5m2")])
    error = oracle.float64(expected) - oracle.float64(oracle.fake_quantize(expected, "e1m2"))
    assert report.max_error == np.abs(error).max()


@pytest.mark.parametrize(
    ("layout", "arrays", "plain"),
    [
        ("gpt-oss", {"up": (X, "e2m1"), "a.weight": (X[None], "e2m1")}, ["up_bias", "up_norm"]),
        (
            "compressed-tensors",
            {"a.weight": (X, "e2m1"), "a.gate.weight": (X, "e4m3fn")},
            ["a.bias"],
        ),
    ],
)
def test_checkpoint(layout, arrays, plain):
    tensors = checkpoint.load(HERE / f"{layout}.safetensors")
    assert sorted(tensors) == sorted([*arrays, *plain])
    assert_same_bytes([tensors[name] for name in plain], list(X[: len(plain)]))
    for name, (x, format) in arrays.items():
        expected = oracle.fake_quantize(x, format, jnp.bfloat16)
        assert_same_bytes(mx.dequantize(tensors[name]), expected)
