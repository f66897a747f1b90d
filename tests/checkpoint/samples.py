"""Small tensors in each layout."""

import jax.numpy as jnp
import numpy as np
import oracle
from support import assert_same_bytes, normal

import jax_mxquant as mx
from jax_mxquant import checkpoint

W = normal((4, 64))

PACKED, SCALES = oracle.quantize(W, "e2m1")

BLOCKS = PACKED.reshape(4, 2, 16)

FP8, FP8_SCALES = oracle.quantize(W, "e4m3fn")

FP8 = FP8.view(jnp.float8_e4m3fn)

INDEX = "model.safetensors.index.json"


def assert_loads(path):
    tensors = checkpoint.load(path)
    assert sorted(tensors) == ["bias", "w"]
    assert_same_bytes([tensors["bias"], tensors["w"]], [W[0], PACKED, SCALES])


def fp4(x=W, **options):
    return mx.quantize(x, "e2m1", **options)


FP8_LAYER = {"a.weight": FP8, "a.weight_scale": FP8_SCALES}

ONE = np.ones(1, np.float32)
