"""Wrote the files of this folder, at commit 9074da4 on jax 0.9.1. Never write them again."""

import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_mxquant as mx
from jax_mxquant import checkpoint

X = (np.arange(3 * 64).reshape(3, 64) * 37 % 101 - 50).astype(np.float32) / 8
ARRAYS = {
    "whole": (X.astype(jnp.bfloat16), "e4m3fn", {}),
    "ragged": (X[:, :41].astype(np.float16), "e2m1", {}),
    "tiles": (X, "e3m2", {"axis": (0, 1), "block_size": 16}),
}


def make_recipe():
    forward = mx.Product(mx.Quantizer("e5m2", block_size=16), mx.Quantizer("mxfp4", tiles=True))
    return mx.Recipe(forward, weight_gradient=mx.MXFP4.weight_gradient)


def program(q):
    x = mx.dequantize(q)
    return x, mx.quantize(x, "e5m2"), mx.error_report(x, "e1m2")


def main(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or the program would hold paths
    arrays = {name: mx.quantize(x, format, **more) for name, (x, format, more) in ARRAYS.items()}
    pickles = {
        "arrays": arrays,
        "flattened": jax.tree.flatten(arrays),
        "recipe": make_recipe(),
        "report": mx.error_report([7.0, 0.125, 1.0, 0.0], "e2m1"),
        "functions": [partial(mx.dot_general, recipe=mx.MXFP4), mx.quantize, mx.dynamic_mx_quant],
    }
    for name, value in pickles.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    exported = jax.export.export(jax.jit(program), platforms=["cpu", "cuda"])(arrays["ragged"])
    (folder / "program.exported").write_bytes(exported.serialize())
    leaves = jax.tree.leaves_with_path(arrays)
    by_leaf = {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}
    (folder / "leaves.pickle").write_bytes(pickle.dumps(by_leaf))
    fp4, fp8 = (mx.quantize(X, format) for format in ("e2m1", "e4m3fn"))
    tensors = {"up": fp4, "up_bias": X[0], "up_norm": X[1], "a.weight": fp4[None]}
    checkpoint.save(folder / "gpt-oss.safetensors", tensors)
    tensors = {"a.weight": fp4, "a.bias": X[0], "a.gate.weight": fp8}
    checkpoint.save(folder / "compressed-tensors.safetensors", tensors, "compressed-tensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
