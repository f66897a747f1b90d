"""Times a training step under `autocast` beside the same model edited by hand, and in bfloat16."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from timing import best_times, machine
from train_transformer import BATCH, CONTEXT, Trainer, Transformer

import jax_mxquant as mx


class EditedTransformer(Transformer):
    recipe: mx.Recipe

    def dense(self, x: jax.Array, features: int) -> jax.Array:
        dot_general = partial(mx.dot_general, recipe=self.recipe, key=self.make_rng("mx"))
        return nn.Dense(features, dtype=jnp.bfloat16, dot_general=dot_general)(x)


class EditedTrainer(Trainer):
    def logits(self, variables: Any, tokens: jax.Array, key: jax.Array) -> jax.Array:
        return EditedTransformer(self.recipe).apply(variables, tokens, rngs={"mx": key})


def tracing_time(trainer: Trainer, *operands: Any) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    trainer.step.trace(*operands)
    return time.perf_counter() - start


def main() -> None:
    print(machine())
    key = jax.random.key(0)
    windows = jnp.asarray(np.random.default_rng(0).integers(256, size=(BATCH, CONTEXT + 1)))
    variables = jax.jit(Transformer().init)(key, windows[:, :-1])
    plain = Trainer(None, steps=100)
    for name in ("MXFP8", "MXFP4", "NVFP4"):
        trainers = [kind(getattr(mx, name), steps=100) for kind in (Trainer, EditedTrainer)]
        operands = variables, trainers[0].optimizer.init(variables), windows, key
        tracing = np.min([[tracing_time(t, *operands) for t in trainers] for _ in range(3)], 0)
        calls = [partial(t.step, *operands) for t in (*trainers, plain)]
        *steps, unquantized = best_times(calls, rounds=20, burst=0.1)
        print(f"{name} a step: {steps[0] / unquantized:.2f} of bfloat16's")
        for what, (ours, by_hand) in {"a step": steps, "tracing": tracing}.items():
            print(f"{name} {what}: {1e3 * ours:.1f} ms, {ours / by_hand:.2f} of the edited model's")


if __name__ == "__main__":
    main()
