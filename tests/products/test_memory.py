"""What products keep and allocate, read from traces and compiled programs."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support import lowered

import jax_mxquant as mx
from products.reference import KEY, RECIPES

pytestmark = pytest.mark.sampled

on_the_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU")


def abstract(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def stored(shape, format, **options):
    return jax.eval_shape(partial(mx.quantize, format=format, **options), abstract(*shape))


def temporaries(function, *operands):
    return jax.jit(function).lower(*operands).compile().memory_analysis().temp_size_in_bytes


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def kept_bytes(function, *operands):
    return nbytes(jax.eval_shape(lambda *each: jax.vjp(function, *each)[1], *operands))


@on_the_cpu
@pytest.mark.parametrize("tokens", [1, 8, 128])
@pytest.mark.parametrize(("format", "axis"), [("mxfp4", -1), ("mxfp8", -1), ("nvfp4", -2)])
def test_a_stored_weight_stays_packed_forward_and_backward(format, axis, tokens):
    q, x = stored((28672, 16384), format, axis=axis), abstract(tokens, 16384)
    activations = 4 * tokens * sum(q.shape)
    gradient = jax.grad(lambda x, q: jnp.tanh(x @ q.mT).sum())
    assert temporaries(lambda x, q: x @ q.mT, x, q) < 32e6 + activations
    assert temporaries(gradient, x, q) < 32e6 + 2 * activations
    assert kept_bytes(lambda x, q: x @ q.mT, x, q) == q.nbytes


@on_the_cpu
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", None])
def test_experts_are_read_where_they_lie(format):
    w = stored((32, 2880, 5760), format, axis=1) if format else abstract(32, 2880, 5760)
    assert temporaries(mx.ragged_dot, abstract(4, 2880), w, abstract(32, dtype=jnp.int32)) < 32e6


@pytest.mark.parametrize(("name", "share"), [("mxfp8", 0.54), ("mxfp4", 0.29), ("nvfp4", 0.29)])
@pytest.mark.parametrize(
    ("tokens", "depth"), [((512,), 0), ((128, 4), 0), ((512,), 1), ((8, 40), 2)]
)
def test_the_backward_pass_keeps_quantized_operands(name, share, tokens, depth):
    layer = partial(mx.matmul, recipe=RECIPES[name], key=KEY)
    for _ in range(depth):
        layer = jax.vmap(layer, (0, None))
    operands = abstract(*tokens, 1024), abstract(1024, 256)
    assert kept_bytes(layer, *operands) < share * nbytes(operands)


@on_the_cpu
@pytest.mark.parametrize("tokens", [(1024,), (8, 128), (256, 4)])
def test_vmap_needs_the_memory_of_the_flat_product(tokens):
    def gradient(layer, x, w):
        return jax.grad(lambda *both: jnp.square(layer(*both)).sum(), (0, 1))(x, w)

    layer, w = partial(mx.matmul, recipe=mx.MXFP4, key=KEY), abstract(512, 512)
    flat = temporaries(partial(gradient, layer), abstract(1024, 512), w)
    mapped = temporaries(partial(gradient, jax.vmap(layer, (0, None))), abstract(*tokens, 512), w)
    assert mapped < 1.25 * flat


@pytest.mark.parametrize(
    ("policy", "count"),
    [("nothing_saveable", 4), ("dots_saveable", 3), ("dots_with_no_batch_dims_saveable", 3)],
)
def test_a_checkpoint_policy_keeps_the_result(policy, count):
    policy = getattr(jax.checkpoint_policies, policy)
    loss = jax.checkpoint(lambda x, w: jnp.tanh(mx.matmul(x, w)).sum(), policy=policy)
    text = lowered(
        jax.value_and_grad(loss, (0, 1)), abstract(8, 32), abstract(32, 16), platform="cpu"
    )
    assert text.count("stablehlo.dot_general") == count
