"""Benchmark cases for products, whole models, shaping and the commands, each beside plain JAX."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cases import Program, normal

import jax_mxquant as mx
from jax_mxquant import checkpoint

KEY = jax.random.key(0)


class Pair(NamedTuple):
    name: str
    ours: Program
    plain: Program
    is_one_call: bool = True  # Otherwise an eager run traces, or dispatches many times.


def with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Any, w: Any) -> Any:
        result, pullback = jax.vjp(function, x, w)
        return result, pullback(result)

    return run


def pairs(seed: int) -> Iterator[tuple[str, Pair]]:
    """Each with its size: small, usual, or ten times as many weights."""
    rng = np.random.default_rng(seed)
    for size, (low, high) in {"small": (2, 4), "usual": (48, 72), "large": (152, 228)}.items():
        k, n = (32 * int(each) for each in rng.integers(low, high, 2))
        tokens = 32 if size == "small" else 32 * int(rng.integers(6, 12))
        few = int(rng.integers(2, 33))
        for group in (_training(tokens, k, n), _stored(few, k, n), _shaping(k, n)):
            yield from ((size, pair._replace(name=f"{pair.name}, {k}x{n}")) for pair in group)


def _training(tokens: int, k: int, n: int) -> Iterator[Pair]:
    x, w = normal((tokens, k), "bfloat16"), normal((k, n), "bfloat16", 1)
    experts, sizes = (
        w.reshape(k, 2, -1).swapaxes(0, 1),
        np.int32([tokens // 4, tokens - tokens // 4]),
    )

    def by_expert(x: Any, w: Any) -> Any:
        return jnp.concatenate([x[: sizes[0]] @ w[0], x[sizes[0] :] @ w[1]])

    subscripts, numbers = "btk,kn->btn", (((1,), (1,)), ((), ()))
    for name, ours, plain, operands in [
        *(
            (
                f"matmul {name}",
                partial(mx.matmul, recipe=getattr(mx, name), key=KEY),
                jnp.matmul,
                (x, w),
            )
            for name in ("MXFP8", "MXFP4", "NVFP4")
        ),
        (
            "einsum",
            partial(mx.einsum, subscripts),
            partial(jnp.einsum, subscripts),
            (x.reshape(2, -1, k), w),
        ),
        ("dot_general", partial(mx.dot_general, dimension_numbers=numbers), jnp.inner, (x, w.T)),
        ("ragged_dot", partial(mx.ragged_dot, group_sizes=sizes), by_expert, (x, experts)),
        ("autocast", lambda x, w: mx.autocast(_mlp)(w, x), lambda x, w: _mlp(w, x), (x, w)),
    ]:
        name = f"{name}, {tokens} tokens"
        yield Pair(name, Program(ours, operands), Program(plain, operands), "autocast" not in name)
        programs = (Program(with_gradients(each), operands) for each in (ours, plain))
        yield Pair(f"{name}, with gradients", *programs, is_one_call=False)


def _mlp(w: Any, x: Any) -> Any:
    return jnp.tanh(x @ w) @ w.T


def _stored(few: int, k: int, n: int) -> Iterator[Pair]:
    w, formats = normal((k, n), "float32", 1), ("mxfp4", "mxfp8", "mxint8", "nvfp4")
    for tokens, format in itertools.product((1, few), formats):
        x = normal((tokens, k), "float32")
        plain = Program(jnp.matmul, (x, w))
        for layout, q in [("kn", mx.quantize(w, format, axis=0)), ("nk", mx.quantize(w.T, format))]:
            ours = Program(partial(mx.einsum, f"mk,{layout}->mn"), (x, q))
            yield Pair(f"stored {format} [{layout}], {tokens} tokens", ours, plain)
    experts = mx.quantize(w.reshape(k, 2, -1).swapaxes(0, 1), "mxfp4", axis=1)
    ours = Program(partial(mx.ragged_dot, group_sizes=np.int32([1, few - 1])), (x, experts))
    yield Pair(f"stored ragged_dot, {few} tokens", ours, Program(jnp.matmul, (x, w[:, : n // 2])))
    ours = Program(mx.autocast(_mlp), (mx.quantize(w, "mxfp4", axis=0), x))
    yield Pair(f"stored autocast, {few} tokens", ours, Program(_mlp, (w, x)), is_one_call=False)


def _shaping(k: int, n: int) -> Iterator[Pair]:
    x, rows = normal((k, n), "bfloat16"), jnp.arange(0, k, 7)
    moves: dict[str, Callable[..., Any]] = {
        "T": lambda _, q: q.T,
        "reshape": lambda _, q: q.reshape(2, -1, 32),
        "rows": lambda _, q: q[rows],
        "blocks": lambda _, q: q[:, 32:],
        "set": lambda _, q, row=x[0]: q.at[3].set(row),
        "concatenate": lambda module, q: module.concatenate([q, q]),
        "stack": lambda module, q: module.stack([q, q]),
    }
    for format, (name, move) in itertools.product(("mxfp4", "mxfp8"), moves.items()):
        ours = Program(partial(move, mx), (mx.quantize(x, format),))
        yield Pair(f"{name} {format}", ours, Program(partial(move, jnp), (x,)))


def commands(seed: int) -> Iterator[str]:
    """A line for each command on a small and on a large model, timed as a whole process."""
    rng = np.random.default_rng(seed)
    for layers in (2, 20):
        width = 32 * int(rng.integers(56, 72))
        with tempfile.TemporaryDirectory() as name:
            source, target = Path(name, "source"), Path(name, "target")
            source.mkdir()
            (source / "config.json").write_text(json.dumps({"model_type": "llama"}))
            w = normal((4 * width, width), "bfloat16")
            weights = {f"model.layers.{i}.mlp.up_proj.weight": w for i in range(layers)}
            checkpoint.save(source / "model.safetensors", weights)
            for words in ([source], ["report", source], ["convert", source, target]):
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "jax_mxquant", *words], check=True, capture_output=True
                )
                command = words[0] if len(words) > 1 else "the survey"
                seconds = time.perf_counter() - start
                yield f"{command} of {layers * w.nbytes / 1e6:.0f} MB: {seconds:.1f} s"
