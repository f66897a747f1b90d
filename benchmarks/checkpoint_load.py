"""Loads a 2 GB gpt-oss checkpoint from the page cache, beside safetensors' own JAX loader."""

import tempfile
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.flax
import safetensors.numpy
from timing import best_times, machine

from jax_mxquant import checkpoint


def write(path: Path) -> None:
    rng = np.random.default_rng(0)
    layer = {
        "experts_blocks": rng.integers(256, size=(8, 5760, 90, 16), dtype=np.uint8),
        "experts_scales": rng.integers(255, size=(8, 5760, 90), dtype=np.uint8),
        "attention": rng.standard_normal((2880, 2880), np.float32).astype(jnp.bfloat16),
        "norm": np.ones(2880, jnp.bfloat16),
    }
    tensors = {f"layers.{i}.{name}": each for i in range(24) for name, each in layer.items()}
    safetensors.numpy.save_file(tensors, path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        write(path)
        loaders = checkpoint.load, safetensors.flax.load_file
        ours, theirs = best_times([partial(load, path) for load in loaders])
        print(f"{path.stat().st_size / 1e9:.2f} GB, {machine()}")
        print(
            f"checkpoint.load {ours:.2f} s, safetensors {theirs:.2f} s: {ours / theirs:.2f} times"
        )


if __name__ == "__main__":
    main()
