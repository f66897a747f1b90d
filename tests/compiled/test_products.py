"""What XLA makes of our products for Hopper and Blackwell."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from products.reference import products

import jax_mxquant as mx
from compiled.offline import SM, compile_for, needs_compiler

pytestmark = needs_compiler


def floats(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.skipif(SM < 100, reason="is for Blackwell")
@pytest.mark.parametrize(
    ("recipe", "backend", "kind"),
    [("MXFP8", "gpu", "mxf8f6f4"), ("MXFP4", None, "mxf4"), ("NVFP4", None, "mxf4nvf4")],
)
def test_a_training_step_is_block_scaled_on_blackwell(recipe, backend, kind):
    def step(x, w, g, key):
        layer = mx.autocast(lambda w, x: x @ w, getattr(mx, recipe), key=key, backend=backend)
        return products(lambda x, w: layer(w, x), x, w, g)

    operands = floats(4, 200, 1024), floats(1024, 512), floats(4, 200, 512)
    program = compile_for(SM, step, *operands, floats(2, dtype=jnp.uint32))
    kernels = "".join(program.xla_ptx).split(".entry")
    assert sum(f"tcgen05.mma.cta_group::1.kind::{kind}.block_scale" in k for k in kernels) == 3
    assert bool(program.mosaic_ptx) == (backend == "gpu")


@pytest.mark.parametrize(
    ("format", "subscripts", "tokens", "dtype"),
    [
        ("mxfp4", "mk,nk->mn", 1, jnp.bfloat16),
        ("mxfp4", "mk,nk->mn", 64, jnp.bfloat16),
        ("mxfp4", "mk,kn->mn", 1, jnp.bfloat16),
        ("mxfp4", "mk,nk->mn", 1, jnp.float32),
        ("mxfp8", "mk,kn->mn", 1, jnp.bfloat16),
        ("mxfp8", "mk,kn->mn", 1, jnp.float32),
        ("nvfp4", "mk,nk->mn", 1, jnp.bfloat16),
        ("nvfp4", "mk,kn->mn", 1, jnp.float32),
    ],
)
def test_a_stored_weight_stays_packed(format, subscripts, tokens, dtype):
    axis, shape = (-1, (4096, 2880)) if ",nk" in subscripts else (-2, (2880, 4096))
    q = jax.eval_shape(partial(mx.quantize, format=format, axis=axis), floats(*shape, dtype=dtype))
    program = compile_for(SM, partial(mx.einsum, subscripts), floats(tokens, 2880, dtype=dtype), q)
    temporaries = program.executable.memory_analysis().temp_size_in_bytes
    print(f"{format} {subscripts} {tokens} {dtype.__name__}: {temporaries} of {q.nbytes} bytes")
    # For NVFP4, XLA stores a float32 factor for each block.
    assert temporaries < q.nbytes * (0.6 if format == "nvfp4" else 0.25)
