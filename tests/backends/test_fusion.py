"""The loops that XLA makes, which decide the speed on a CPU, are read from compiled programs."""

import re

import jax
import jax.numpy as jnp
import pytest
from support import normal

import jax_mxquant as mx
from jax_mxquant._backends.xla.fusion import boundary

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU")


def loop_shapes(function, x):
    return re.findall(
        r"= (\w+\[[\d,]*\])\S* fusion\(", jax.jit(function).lower(x).compile().as_text()
    )


def test_a_boundary_ends_a_loop():
    x = jnp.ones(4096, jnp.int32)
    assert loop_shapes(lambda x: (x * x).astype(jnp.int8) + 1, x) == ["s8[4096]"]
    assert "s32[4096]" in loop_shapes(lambda x: boundary(x * x).astype(jnp.int8) + 1, x)


def test_each_pair_of_a_block_is_encoded_under_one_scale():
    assert "u8[64,8,16]" in loop_shapes(lambda x: mx.quantize(x, "e2m1"), normal((64, 256)))
