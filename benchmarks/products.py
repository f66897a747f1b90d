"""Products on stored weights and on experts, beside the same products on float32 weights."""

import argparse
import ctypes
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cases import Program, normal
from timing import best_times, machine

import jax_mxquant as mx


class Row(NamedTuple):
    name: str
    target: float | None  # for our time over the baseline's
    make: Callable[[], tuple[Program, Program]]


def stored(
    format: str, layout: str, tokens: int, shape: tuple[int, int]
) -> tuple[Program, Program]:
    """The baseline is x @ w with w as [K, N], the layout in which XLA multiplies fastest."""
    x, w = normal((tokens, shape[0]), "float32", 1), normal(shape, "float32")
    if layout == "[N, K]":
        ours = Program(lambda x, q: x @ q.mT, (x, mx.quantize(w.T.astype(jnp.bfloat16), format)))
    else:
        axis = -2 if layout == "[K, N]" else -1
        ours = Program(mx.matmul, (x, mx.quantize(w.astype(jnp.bfloat16), format, axis=axis)))
    return ours, Program(jnp.matmul, (x, w))


def random_mxfp4(shape: tuple[int, ...]) -> mx.MXArray:
    rng = np.random.default_rng(0)
    data = rng.integers(256, size=(*shape[:-1], shape[-1] // 2), dtype=np.uint8)
    return mx.MXArray(
        data, rng.integers(118, 124, (*shape[:-1], shape[-1] // 32), np.uint8), "e2m1"
    )


def gpt_oss() -> tuple[Program, Program]:
    """The baseline is four of our own one-token products."""
    experts, x = random_mxfp4((32, 5760, 2880)), normal((4, 2880), "float32", 1)
    sizes = jnp.zeros(32, jnp.int32).at[jnp.array([3, 11, 12, 30])].set(1)
    ours = Program(lambda x, q, sizes: mx.ragged_dot(x, q.mT, sizes), (x, experts, sizes))
    four = [experts[index] for index in (3, 11, 12, 30)]
    return ours, Program(lambda x, four: [x[i] @ q.mT for i, q in enumerate(four)], (x, four))


def experts(kind: str, sizes: np.ndarray, shape: tuple[int, int]) -> tuple[Program, Program]:
    """The baseline multiplies all tokens by one float32 matrix, and quantizes nothing."""
    x, w = normal((sizes.sum(), shape[0]), "float32", 1), normal((len(sizes), *shape), "float32")
    plain = Program(jnp.matmul, (x, w[0]))
    if "bfloat16" in kind:
        x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)

    def with_gradients(product: Callable[..., jax.Array], x: jax.Array, w: Any, *sizes: Any) -> Any:
        out, pullback = jax.vjp(lambda x, w: product(x, w, *sizes), x, w)
        return out, pullback(out)

    if kind == "stored MXFP4":
        q = random_mxfp4((len(sizes), *shape[::-1]))
        ours = Program(lambda x, q, sizes: mx.ragged_dot(x, q.mT, sizes), (x, q, sizes))
    else:
        product = partial(mx.ragged_dot, recipe=mx.MXFP8 if "MXFP8" in kind else mx.Recipe())
        if "gradients" in kind:
            ours = Program(partial(with_gradients, product), (x, w, sizes))
            return ours, Program(partial(with_gradients, jnp.matmul), (x, w[0]))
        ours = Program(product, (x, w, sizes))
    return ours, plain


def rows(shape: tuple[int, int], rng: np.random.Generator) -> Iterator[Row]:
    for format in ("mxfp4", "nvfp4", "mxfp8", "e5m2", "e2m3", "mxint8"):
        for layout in ("[N, K]", "[K, N]", "[K, N] in blocks along N"):
            target = 0.8 if (format, layout) == ("mxfp4", "[N, K]") else 1.5
            yield Row(
                f"{format} {layout}, 1 token", target, partial(stored, format, layout, 1, shape)
            )
    for tokens in (2, 8, int(rng.integers(16, 64)), int(rng.integers(100, 512)), 512):
        for format in ("mxfp4", "nvfp4", "mxfp8"):
            for layout in ("[N, K]", "[K, N]"):
                make = partial(stored, format, layout, tokens, shape)
                yield Row(
                    f"{format} {layout}, {tokens} tokens", 1.5 if tokens < 512 else 1.15, make
                )
    yield Row("gpt-oss gate_up_proj, 1 token in 4 of 32", 1.5, gpt_oss)
    for least, most in (128, 256), (512, 1024):
        sizes = rng.integers(least, most, 4).astype(np.int32)
        for kind in ("stored MXFP4", "float32", "bfloat16", "MXFP8", "MXFP8 with gradients"):
            name = f"ragged_dot {kind}, {least} to {most} tokens"
            yield Row(name, 1.5, partial(experts, kind, sizes, (2880, 5760)))


def qwix_product(x: jax.Array, w: jax.Array) -> Callable[[], Any]:
    import qwix

    q = qwix.quantize(w.T.astype(jnp.bfloat16), "mxfp4", channelwise_axes=[0], tiled_axes={1: 32})
    return Program(lambda x, q: qwix.dot_general(x, q, (((1,), (1,)), ((), ()))), (x, q)).jitted()


def ggml_product(folder: str, x: jax.Array, w: jax.Array) -> Callable[[], Any]:
    """llama.cpp's MXFP4 product, which rounds x to 8 bits."""
    base, cpu = (
        ctypes.CDLL(f"{folder}/libggml-{n}.so", ctypes.RTLD_GLOBAL) for n in ("base", "cpu")
    )

    def invoke(name: str, *arguments: Any) -> ctypes.c_void_p:
        function = getattr(base, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        wide = (ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments)
        return ctypes.c_void_p(function(*wide))

    class Memory(ctypes.Structure):
        _fields_ = [("size", ctypes.c_size_t), ("at", ctypes.c_void_p), ("lazy", ctypes.c_bool)]

    cpu.ggml_cpu_init()
    float32, mxfp4, (depth, columns) = 0, 39, w.shape
    context, host_x, host_w = invoke("init", Memory(w.size + 2**28)), np.array(x), np.array(w.T)
    weight = invoke("new_tensor_2d", context, mxfp4, depth, columns)
    tokens = invoke("new_tensor_2d", context, float32, depth, len(x))
    source = ctypes.c_void_p(host_w.ctypes.data)
    invoke("quantize_chunk", mxfp4, source, invoke("get_data", weight), 0, columns, depth, None)
    ctypes.memmove(invoke("get_data", tokens), host_x.ctypes.data, host_x.nbytes)
    graph = invoke("new_graph", context)
    invoke("build_forward_expand", graph, invoke("mul_mat", context, weight, tokens))
    return partial(cpu.ggml_graph_compute_with_ctx, context, graph, os.cpu_count())


def print_peers(shape: tuple[int, int], ggml: str | None) -> None:
    for tokens in (1, 8):
        ours, plain = stored("mxfp4", "[N, K]", tokens, shape)
        calls = {"ours": ours.jitted(), "float32": plain.jitted()}
        if importlib.util.find_spec("qwix"):
            calls["qwix"] = qwix_product(*plain.operands)
        if ggml:
            calls["llama.cpp"] = ggml_product(ggml, *plain.operands)
        times = best_times(list(calls.values()), burst=0.1)
        print(
            f"MXFP4 x {tokens}:",
            *(f"{n} {1e3 * t:.2f}" for n, t in zip(calls, times, strict=True)),
            sep="  ",
        )


def print_saved_bytes() -> None:
    x, w = normal((4096, 1024), "bfloat16", 1), normal((1024, 1024), "bfloat16")
    for name in ("MXFP8", "MXFP4", "NVFP4"):
        layer = partial(mx.matmul, recipe=getattr(mx, name), key=jax.random.key(0))
        saved = sum(leaf.nbytes for leaf in jax.tree.leaves(jax.vjp(layer, x, w)[1]))
        print(f"{name} keeps {saved / (x.nbytes + w.nbytes):.3f} of its operands' bfloat16 bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes")
    parser.add_argument("--shape", type=int, nargs=2, metavar=("K", "N"), help="of the weight")
    parser.add_argument("--only", default="", help="a regular expression that rows must match")
    parser.add_argument("--ggml", metavar="FOLDER", help="holds llama.cpp's libggml-cpu.so")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    shape = tuple(
        options.shape or (32 * int(rng.integers(96, 192)), 32 * int(rng.integers(192, 512)))
    )
    print(f"K x N = {shape[0]} x {shape[1]}, {machine()}, milliseconds")
    print(f"{'':56}{'ours':>8}{'baseline':>9}{'ratio':>7}{'target':>7}{'temp MB':>8}")
    for row in rows(shape, rng):
        if re.search(options.only, row.name):
            ours, baseline = row.make()
            compiled = jax.jit(ours.function).lower(*ours.operands).compile()
            mine, theirs = best_times([partial(compiled, *ours.operands), baseline.jitted()])
            memory = compiled.memory_analysis().temp_size_in_bytes / 1e6
            figures = f"{1e3 * mine:8.2f}{1e3 * theirs:9.2f}{mine / theirs:7.2f}{row.target:7.2f}"
            missed = "  missed" * (mine / theirs > row.target)
            print(f"{row.name:56}{figures}{memory:8.1f}{missed}", flush=True)
    if re.search(options.only, "peers"):
        print_peers(shape, options.ggml)
        print_saved_bytes()


if __name__ == "__main__":
    main()
