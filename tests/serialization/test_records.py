import copy
import pickle
import pickletools

import jax
import pytest
from support import assert_same_bytes, normal

import jax_mxquant as mx
from jax_mxquant import _serialization, checkpoint


@pytest.mark.parametrize("format", ["e2m1", "mxint8", "nvfp4"])
@pytest.mark.parametrize("restore", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))])
def test_arrays(format, restore):
    q = mx.quantize(normal((2, 33)), format, axis=(0, 1))
    exported = jax.export.export(jax.jit(lambda q: q))(q)
    for same in restore(q), jax.export.deserialize(exported.serialize()).call(q):
        assert jax.tree.structure(same) == jax.tree.structure(q)
        assert_same_bytes(same, q)


def test_pickles_name_no_module_that_may_move():
    q = mx.quantize(normal((2, 33)), "nvfp4")
    values = [jax.tree.structure(q), mx.MXFP4, mx.matmul, mx.MXArray, checkpoint.Checkpoint(a=1)]
    pickled = pickle.dumps([values, q, mx.error_report([1.0], "e2m1")])
    assert pickle.loads(pickled)[0] == values
    names = {name for _, name, _ in pickletools.genops(pickled) if "jax_mxquant" in str(name)}
    assert names == {"jax_mxquant", "jax_mxquant._serialization", "jax_mxquant.checkpoint"}


def test_a_later_version_is_refused(monkeypatch):
    monkeypatch.setattr(_serialization, "_VERSION", 99)
    pickled = pickle.dumps(mx.Quantizer("e2m1"))
    monkeypatch.undo()
    with pytest.raises(ValueError, match="Quantizer has format version 99; upgrade"):
        pickle.loads(pickled)
