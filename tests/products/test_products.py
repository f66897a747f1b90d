import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from support import normal

import jax_mxquant as mx
from products.reference import KEY, MIXED, RECIPES, assert_close, products, reference

pytestmark = pytest.mark.sampled

MATRICES = ((1,), (0,)), ((), ())
Q = mx.Quantizer


@pytest.mark.parametrize("recipe", [mx.MXFP8, MIXED], ids=["mxfp8", "mixed"])
@pytest.mark.parametrize(
    "labels",
    [
        "mk kn mn k",
        "btk kn btn k",
        "km nk mn k",
        "mbk nkb bmn k",
        "jmk knj mn kj",
        "mk k m k",
        "k k  k",
        "m n mn ",
        "mz zn mn z",
    ],
)
def test_three_products_against_the_oracle(labels, recipe):
    sizes = {"b": 2, "j": 3, "k": 70, "m": 10, "n": 40, "t": 33, "z": 0}
    left, right, out, summed = labels.split(" ")
    x, w, g = (
        normal([sizes[c] for c in each], jnp.float32, i)
        for i, each in enumerate((left, right, out))
    )
    batch = [c for c in out if c in left and c in right]
    dimensions = [
        [[own.index(c) for c in group] for own in (left, right)] for group in (summed, batch)
    ]
    layer = partial(mx.dot_general, dimension_numbers=dimensions, recipe=recipe)
    assert_close(
        jax.jit(partial(products, layer))(x, w, g), reference(x, w, np.asarray(g), labels, recipe)
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bit_operands_accumulate_in_float32(dtype):
    x, w, g = normal((10, 4096), dtype), normal((4096, 8), dtype, 1), normal((10, 8), dtype, 2)
    expected = reference(x, w, g, "mk kn mn k", mx.MXFP8)
    got = products(mx.matmul, x, w, g)
    assert [each.dtype for each in got] == [dtype] * 3
    assert_close(got, expected, float(jnp.finfo(dtype).eps) / 2)
    assert_close([mx.dot_general(x, w, MATRICES, None, jnp.float32)], expected[:1])


def test_mixed_dtypes():
    got = products(mx.matmul, normal((3, 32)), normal((32, 4), jnp.float32), jnp.ones((3, 4)))
    assert [each.dtype for each in got] == [jnp.float32, jnp.bfloat16, jnp.float32]


@pytest.mark.parametrize(
    "shapes",
    [
        ((40,), (40,)),
        ((40,), (2, 40, 3)),
        ((2, 3, 40), (40,)),
        ((2, 1, 3, 40), (4, 40, 5)),
        ((1, 3, 40), (2, 1, 40, 5)),
        ((3, 40), (2, 40, 5)),
        ((2, 1, 4, 3, 40), (6, 4, 40, 5)),
    ],
)
def test_matmul_broadcasts_as_numpy_does(shapes):
    x, w = (normal(shape, jnp.float32, seed) for seed, shape in enumerate(shapes))
    options = {"format": "e4m3fn", "scale_rule": "rceil"}
    expected = oracle.fake_quantize(x, **options) @ oracle.fake_quantize(
        w, axis=-min(w.ndim, 2), **options
    )
    assert_close([mx.matmul(x, w)], [expected])


def test_hadamard_rotation():
    x, w, g = (normal(shape, jnp.float32, i) for i, shape in enumerate([(40, 8), (8, 6), (40, 6)]))

    def weight_gradient(product):
        return products(partial(mx.matmul, recipe=mx.Recipe(weight_gradient=product)), x, w, g)[2:]

    assert_close(weight_gradient(mx.Product(hadamard=True)), [x.T @ g])
    rotation = np.kron(np.eye(2), oracle.hadamard(32).T)[:, :40] / np.sqrt(32)
    left, right = (
        oracle.fake_quantize(rotation @ each, "e2m1", jnp.float32, axis=0, scale_rule="rceil")
        for each in (x, g)
    )
    assert_close(weight_gradient(mx.Product(Q("e2m1"), Q("e2m1"), hadamard=True)), [left.T @ right])


def test_mxfp4_gradients_are_unbiased_given_the_other_operand():
    x, w, g = (
        normal(shape, jnp.float32, i) for i, shape in enumerate([(10, 40), (40, 36), (10, 36)])
    )
    keys = jax.random.split(jax.random.key(0), 2000)
    draws = jax.jit(
        jax.vmap(lambda key: products(partial(mx.matmul, recipe=mx.MXFP4, key=key), x, w, g))
    )(keys)
    exact_gradient = dataclasses.replace(
        mx.MXFP4,
        input_gradient=dataclasses.replace(mx.MXFP4.input_gradient, lhs=None),
        weight_gradient=dataclasses.replace(mx.MXFP4.weight_gradient, rhs=None),
    )
    expected = products(partial(mx.matmul, recipe=exact_gradient), x, w, g)
    assert_close([draws[0][0]], expected[:1])
    for each, mean in zip(draws[1:], expected[1:], strict=True):
        assert each.std(0).min() > 0
        assert (np.abs(each.mean(0) - mean) < 5 * each.std(0) / np.sqrt(len(keys))).all()


@pytest.mark.parametrize("recipe", [mx.MXFP8, mx.MXFP4], ids=["mxfp8", "mxfp4"])
def test_a_loss_mask_gives_finite_gradients(recipe):
    x, w, g = normal((70, 64)), normal((64, 64)), normal((70, 64))
    g[5:] = 0
    _, dx, dw = products(partial(mx.matmul, recipe=recipe, key=jax.random.key(0)), x, w, g)
    assert jnp.isfinite(dw).all()
    assert (dx[:5] != 0).any(-1).all()
    assert (dx[5:] == 0).all()


def test_vmap_scan_and_checkpoint():
    x, w, g = (normal((3, 32, 32), jnp.float32, seed) for seed in range(3))
    expected = reference(x, w, g, "bmk bkn bmn k", mx.MXFP8)
    for function in (
        jax.vmap(mx.matmul),
        jax.checkpoint(mx.matmul),
        lambda x, w: lax.map(lambda pair: jax.checkpoint(mx.matmul)(*pair), (x, w)),
    ):
        assert_close(jax.jit(partial(products, function))(x, w, g), expected)


def test_an_mx_array_is_used_as_it_is():
    x, w, g = (
        normal(shape, jnp.float32, i) for i, shape in enumerate([(10, 40), (40, 36), (10, 36)])
    )
    e4m3 = Q("e4m3fn")
    options = {"format": "e5m2", "axis": -1}  # which e4m3fn along the other axis cannot hold
    stored = oracle.fake_quantize(w, **options)
    expected = reference(x, stored, g, "mk kn mn k", mx.Recipe(mx.Product(e4m3), mx.Product(e4m3)))
    out, pullback = jax.vjp(partial(mx.matmul, recipe=mx.MXFP8), x, mx.quantize(w, **options))
    dx, dw = pullback(g)
    assert_close([out, dx], expected[:2])
    assert not np.asarray(dw.data).view(np.uint8).any()

    recipe = mx.Recipe(mx.Product(None, e4m3), weight_gradient=mx.Product(None, e4m3))
    expected = reference(oracle.fake_quantize(x, "e5m2", axis=0), w, g, "mk kn mn k", recipe)
    out, pullback = jax.vjp(partial(mx.matmul, mx.quantize(x, "e5m2", axis=0), recipe=mx.MXFP8), w)
    assert_close([out, *pullback(g)], expected[::2])


def test_a_key_is_needed_only_by_a_product_that_runs():
    x, w = normal((4, 32)), normal((32, 4))
    assert mx.matmul(x, w, recipe=mx.MXFP4).shape == (4, 4)
    np.testing.assert_array_equal(mx.matmul(x, w, key=jax.random.key(0)), mx.matmul(x, w))
    with pytest.raises(ValueError, match=r"recipe\.input_gradient\.lhs rounds stochastically"):
        jax.grad(lambda x: mx.matmul(x, w, recipe=mx.MXFP4).sum())(x)
    recipe = mx.Recipe(weight_gradient=mx.MXFP4.weight_gradient)
    assert jax.grad(lambda x: mx.matmul(x, w, recipe=recipe).sum())(x).shape == x.shape


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.matmul(X, X), ValueError, r"got shapes \(2, 3\) and \(2, 3\)"),
        (lambda: mx.matmul(X, X.T.astype(int)), TypeError, "rhs must be an array of"),
        (lambda: mx.matmul(X, X.T, recipe="mxfp8"), TypeError, "recipe must be a Recipe"),
        (lambda: mx.matmul(X, X.T, key=3), ValueError, "key must be a single key"),
        (lambda: mx.dot_general(X, X, (((2,), (1,)), ((), ()))), ValueError, "dimension_numbers"),
        (lambda: mx.dot_general(X, X, (((1,), ()), ((), ()))), ValueError, "dimension_numbers"),
        (lambda: mx.dot_general(X, X, MATRICES, recipe=mx.MXFP4), ValueError, "dimension_numbers"),
        (lambda: mx.dot_general(X, X.T, MATRICES, None, int), TypeError, "preferred_element_type"),
        (lambda: mx.dot_general(X, X, (1, 2)), ValueError, r"dimension_numbers .* got \(1, 2\)"),
        (lambda: mx.einsum("mk,kn", X, X), ValueError, "'mk,kn': an axis has lengths 3 and 2"),
        (lambda: mx.einsum("mk,k->z", X, X), ValueError, "subscripts must fit"),
        (lambda: mx.einsum("a,b,c", X, X), ValueError, "subscripts must fit"),
        (lambda: mx.einsum(X, X, X), TypeError, "subscripts must be a string"),
        (lambda: mx.matmul(X, X.T, backend="gpu"), ValueError, "'gpu' cannot run mx_dot"),
        (lambda: mx.matmul(X, X.T, backend="tpu"), ValueError, "backend must be one of"),
        (lambda: mx.matmul(X, X.T, out_sharding=jax.P("a")), ValueError, "out_sharding must"),
        (lambda: Q("e2m1", scale_rule="up"), ValueError, "scale_rule must"),
        (lambda: mx.Product("e2m1"), TypeError, "lhs must be a Quantizer or None; got 'e2m1'"),
        (lambda: mx.Recipe(None), TypeError, "forward must be a Product; got None"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("recipe", [mx.MXFP8, mx.Recipe()], ids=["mxfp8", "plain"])
def test_batched_sixteen_bit_gradients(dtype, recipe):
    v, p = normal((2, 32, 4, 16), dtype), normal((2, 4, 32, 32), dtype, 1)
    g = normal((2, 32, 4, 16), dtype, 2)

    def attend(v, p):
        out = mx.dot_general(v, p, (((1,), (3,)), ((0, 2), (0, 1))), recipe=recipe)
        return out.transpose(0, 3, 1, 2)

    out, *gradients = reference(v, p, g.transpose(0, 2, 3, 1), "bkhd bhqk bhdq k", recipe)
    got = jax.jit(partial(products, attend))(v, p, g)
    assert_close(got, [out.transpose(0, 3, 1, 2), *gradients], float(jnp.finfo(dtype).eps) / 2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("exponent", [126, -110])
@pytest.mark.parametrize("side", [0, 1])
def test_the_rotation_holds_over_the_whole_range(dtype, exponent, side):
    """A power of two that moves from one operand to the other leaves their product as it is."""
    operands = [np.tile(oracle.hadamard(32)[:, 3:4] * 1.5, (2, 1)), normal((64, 1), std=0.01)]
    operands = [each.astype(dtype) for each in operands]
    recipe = mx.Recipe(mx.Product(Q("e2m1"), Q("e2m1"), hadamard=True))

    def product(a, b):
        a, b = (b, a) if side else (a, b)
        return oracle.float64(mx.dot_general(a.T, b, MATRICES, None, jnp.float32, recipe=recipe))

    shift = exponent // 2
    moved = [each * dtype(2.0**e) for each, e in zip(operands, (exponent, -shift), strict=True)]
    np.testing.assert_array_equal(product(*moved), product(*operands) * 2.0 ** (exponent - shift))
    assert product(*operands)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("tokens", [(70,), (2, 32)])
def test_four_bit_recipes_against_the_oracle(name, tokens):
    """With the signs of the rotation, and the noise of each operand."""
    x, w, g = (
        normal(shape, jnp.float32, i)
        for i, shape in enumerate([(*tokens, 40), (40, 36), (*tokens, 36)])
    )
    out, dx, dw = products(partial(mx.matmul, recipe=RECIPES[name], key=KEY), x, w, g)
    expected = reference(x.reshape(-1, 40), w, g.reshape(-1, 36), "mk kn mn k", RECIPES[name])
    assert_close([out.reshape(-1, 36), dx.reshape(-1, 40), dw], expected)


def test_each_operand_has_noise_of_its_own():
    noisy = Q("e2m1", round_mode="stochastic")
    x, recipe = jnp.full((1, 2**14), 2.5), mx.Recipe(mx.Product(noisy, noisy))
    mean = mx.matmul(x, x.T, recipe=recipe, key=KEY) / x.size
    assert abs(mean - 6.25) < 0.1  # With the same noise in both, it would be 6.5.


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("btk,kn->btn", [(2, 3, 40), (40, 5)]),
        ("nk, mk", [(5, 40), (3, 40)]),
        ("bthk,hkd->dtb", [(2, 3, 4, 8), (4, 8, 6)]),
        ("...k,ekn->e...n", [(2, 3, 40), (4, 40, 5)]),
        ("...mk,...kn->...mn", [(2, 1, 3, 8), (4, 8, 5)]),
        ("bk,bk->b", [(3, 40), (3, 40)]),
        ("mk,kn->n", [(3, 40), (40, 5)]),
        ("mk,kn->m", [(3, 40), (40, 5)]),
        ("mm,mnn->mn", [(3, 3), (3, 4, 4)]),
        ("mk,kn->mn", [(3, 1), (6, 5)]),
        (",n->n", [(), (4,)]),
    ],
)
def test_einsum_is_numpys(subscripts, shapes):
    x, w = (normal(shape, jnp.float32, seed) for seed, shape in enumerate(shapes))
    g = normal(np.einsum(subscripts, x, w).shape, jnp.float32, 2)
    ours = partial(mx.einsum, subscripts, recipe=mx.Recipe())
    assert_close(products(ours, x, w, g), products(partial(jnp.einsum, subscripts), x, w, g))
    expected = np.einsum(subscripts, x, oracle.fake_quantize(w, "e2m1"))
    assert_close([mx.einsum(subscripts, x, mx.quantize(w, "e2m1"))], [expected])


def test_einsums_second_operand_is_the_weight():
    x, w, g = (normal(s, jnp.float32, i) for i, s in enumerate([(40, 10), (36, 40), (10, 36)]))
    out, *gradients = products(partial(mx.einsum, "km,nk->nm", recipe=MIXED), x, w, g.T)
    assert_close([out.T, *gradients], reference(x, w, g, "km nk mn k", MIXED))


def test_symbolic_shapes():
    x, w, g = (normal(s, jnp.float32, i) for i, s in enumerate([(10, 40), (40, 36), (10, 36)]))
    q = mx.quantize(w, "e2m1", axis=0)

    def step(x, g):
        return *products(mx.matmul, x, w, g), x @ q

    exported = jax.export.export(jax.jit(step))(*jax.export.symbolic_args_specs((x, g), "m, _"))
    stored = x @ oracle.fake_quantize(w, "e2m1", axis=0)
    assert_close(exported.call(x, g), [*reference(x, w, g, "mk kn mn k", mx.MXFP8), stored])


def test_a_fused_bfloat16_gradient_is_rounded_before_it_is_rotated():
    x, w, a, b = (normal((64, 64), seed=seed) for seed in range(4))
    layer = partial(mx.matmul, recipe=mx.MXFP4, key=KEY)
    got = jax.jit(lambda a, b: products(layer, x, w, a * b))(a, b)
    assert_close(got, reference(x, w, a * b, "mk kn mn k", mx.MXFP4), 2**-8)


@pytest.mark.parametrize(
    "subscripts", ["mk,kn->nm", "km,nk->mn", "bkm,kn->nbm", "mk,bkn->bmn", "bmk,bkn->nmb"]
)
def test_large_bfloat16_products_among_transposes(subscripts):
    """A CPU may multiply these in bfloat16, which older XLA can do only in some forms."""
    lengths = {"b": 2, "k": 96, "m": 64, "n": 128}
    labels = subscripts.replace("->", ",").split(",")
    x, w, g = (normal([lengths[c] for c in each[::-1]], seed=i) for i, each in enumerate(labels))

    def step(einsum, *three):
        return products(lambda x, w: einsum(subscripts, x.T, w.T).T, *three)

    got = jax.jit(partial(step, partial(mx.einsum, recipe=mx.Recipe())))(x, w, g)
    assert_close(got, step(jnp.einsum, *(each.astype(np.float32) for each in (x, w, g))), 2**-8)
