"""Trains a small transformer on Python's own documentation in bfloat16 and in each recipe.

Runs with one seed share their first weights and their batches, and differ only in the recipe.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jax_mxquant as mx

RECIPES = {"bfloat16": None, "MXFP8": mx.MXFP8, "MXFP4": mx.MXFP4, "NVFP4": mx.NVFP4}


def with_scale_rule(rule: str) -> mx.Recipe:
    """MXFP4 with another scale rule for the operands that are rounded to nearest."""
    x, w = (mx.Quantizer("e2m1", scale_rule=rule, tiles=tiles) for tiles in (False, True))
    g = mx.MXFP4.input_gradient.lhs
    return mx.Recipe(mx.Product(x, w), mx.Product(g, w), mx.Product(x, g, hadamard=True))


VARIANTS = {
    "even": with_scale_rule("even"),
    "rceil": with_scale_rule("rceil"),
    "forward": mx.Recipe(mx.MXFP4.forward),
    "backward": dataclasses.replace(mx.MXFP4, forward=mx.Product()),
}
WIDTH, DEPTH, HEADS, CONTEXT, BATCH = 128, 2, 4, 64, 16
EVALUATIONS = 10


def rotary(x: jax.Array) -> jax.Array:
    """Turns each pair of a head's features by an angle that grows with the position."""
    a, b = jnp.split(x, 2, -1)
    angle = np.arange(CONTEXT)[None, :, None, None] * 100.0 ** -np.linspace(0, 1, a.shape[-1])
    cos, sin = np.cos(angle), np.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


class Transformer(nn.Module):
    def dense(self, x: jax.Array, features: int) -> jax.Array:
        return nn.Dense(features, dtype=jnp.bfloat16)(x)

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH, embedding_init=nn.initializers.normal(1))(tokens)
        for _ in range(DEPTH):
            heads = self.dense(nn.LayerNorm()(x), 3 * WIDTH).reshape(*tokens.shape, 3 * HEADS, -1)
            q, k, v = jnp.split(heads.astype(jnp.float32), 3, axis=2)
            attended = jax.nn.dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
            x += self.dense(attended.reshape(x.shape), WIDTH)
            x += self.dense(nn.relu(self.dense(nn.LayerNorm()(x), 4 * WIDTH)), WIDTH)
        return nn.Dense(256, name="head")(nn.LayerNorm()(x))


def corpus() -> tuple[np.ndarray, np.ndarray]:
    """Training bytes and held-out windows. Topics repeat paragraphs, so each is kept once."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    parts = [p for i, p in enumerate(paragraphs) if i % 10], paragraphs[::10]
    training, held_out = (np.frombuffer("\n\n".join(part).encode(), np.uint8) for part in parts)
    batches = len(held_out) // (BATCH * (CONTEXT + 1))
    return training, held_out[: batches * BATCH * (CONTEXT + 1)].reshape(batches, BATCH, -1)


class Run(NamedTuple):
    steps: list[int]
    losses: list[float]  # held out, in nats for each byte
    step_seconds: float  # the median, for the whole jitted step


@dataclasses.dataclass
class Trainer:
    """Compiles once for a recipe, and trains from any seed."""

    recipe: mx.Recipe | None
    steps: int

    def __post_init__(self) -> None:
        schedule = optax.warmup_cosine_decay_schedule(0, 5e-3, self.steps // 10, self.steps)
        self.optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))
        self.loss, self.step = jax.jit(self._loss), jax.jit(self._step)

    def logits(self, variables: Any, tokens: jax.Array, key: jax.Array) -> jax.Array:
        apply = Transformer().apply
        if self.recipe:  # As is usual, the output layer is not quantized.
            apply = mx.autocast(apply, self.recipe, select=lambda path: "head" not in path, key=key)
        return apply(variables, tokens)

    def _loss(self, variables: Any, windows: jax.Array, key: jax.Array) -> jax.Array:
        logits = self.logits(variables, windows[:, :-1], key)
        labels = windows[:, 1:].astype(int)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def _step(self, variables: Any, state: Any, windows: jax.Array, key: jax.Array) -> Any:
        gradients = jax.grad(self._loss)(variables, windows, key)
        updates, state = self.optimizer.update(gradients, state, variables)
        return optax.apply_updates(variables, updates), state

    def train(self, seed: int, report: Callable[[int, float], None] = lambda *_: None) -> Run:
        training, held_out = corpus()
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        variables = jax.jit(Transformer().init)(key, held_out[0, :, :-1])
        state = self.optimizer.init(variables)
        steps, losses, seconds = [], [], []
        for step in range(1, self.steps + 1):
            starts = rng.integers(len(training) - CONTEXT, size=(BATCH, 1))
            windows, step_key = (
                training[starts + np.arange(CONTEXT + 1)],
                jax.random.fold_in(key, step),
            )
            start = time.perf_counter()
            variables, state = jax.block_until_ready(self.step(variables, state, windows, step_key))
            seconds.append(time.perf_counter() - start)
            if (self.steps - step) % max(self.steps // EVALUATIONS, 1) == 0:
                steps.append(step)
                losses.append(
                    statistics.mean(float(self.loss(variables, each, key)) for each in held_out)
                )
                report(step, losses[-1])
        return Run(steps, losses, statistics.median(seconds))


def plot(runs: dict[str, list[Run]]) -> Any:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for color, (name, seeds) in enumerate(runs.items()):
        for index, (run, baseline) in enumerate(zip(seeds, runs["bfloat16"], strict=True)):
            style = {"color": f"C{color}", "label": None if index else name, "linewidth": 1.2}
            left.plot(run.steps, run.losses, **style)
            right.plot(run.steps, 100 * (np.divide(run.losses, baseline.losses) - 1), **style)
    left.set(xlabel="step", ylabel="held-out loss (nats per byte)")
    right.set(xlabel="step", ylabel="above bfloat16 with the same seed (%)")
    left.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to train from")
    parser.add_argument("--variants", action="store_true", help="also train variants of MXFP4")
    parser.add_argument("--plot", default="training.png", metavar="PNG")
    options = parser.parse_args()
    runs = {}
    for name, recipe in (RECIPES | VARIANTS if options.variants else RECIPES).items():
        trainer = Trainer(recipe, options.steps)

        def report(step: int, loss: float, name: str = name) -> None:
            print(f"{name} step {step}: {loss:.4f}", flush=True)

        runs[name] = [trainer.train(seed, report) for seed in range(options.seeds)]
    for name, seeds in runs.items():
        finals = (
            f"{run.losses[-1]:.4f} ({run.losses[-1] / baseline.losses[-1] - 1:+.2%})"
            for run, baseline in zip(seeds, runs["bfloat16"], strict=True)
        )
        print(f"{name:9}{1e3 * seeds[0].step_seconds:6.1f} ms a step  ", *finals)
    plot(runs).savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
