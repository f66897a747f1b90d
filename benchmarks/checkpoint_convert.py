"""Converts a 4 GB Llama from the page cache, beside compressed-tensors. Needs the extra `interop`.

Ours is the first call in a new process: compiling, reading, quantizing and writing to the disk.
Theirs is only choosing scales and compressing, for one layer that is already in memory.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from timing import machine

LAYERS, WIDTH, HIDDEN = 9, 4096, 14336  # Llama 3 8B has 32 such layers.
SHAPES = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"},
    **{f"self_attn.{name}_proj": (WIDTH // 4, WIDTH) for name in "kv"},
    **{f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (WIDTH, HIDDEN),
}
THEIR_NAMES = {
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
# A child's own count would start from that of this process.
PROGRAM = """
import sys, time
from jax_mxquant import checkpoint
start = time.perf_counter()
checkpoint.convert(*sys.argv[1:])
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(time.perf_counter() - start, peak)
"""


def write(folder: Path, layer: dict[str, np.ndarray]) -> None:
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    for number in range(1, LAYERS + 1):
        tensors = {f"model.layers.{number}.{name}.weight": x for name, x in layer.items()}
        safetensors.numpy.save_file(tensors, folder / f"model-{number}-of-{LAYERS}.safetensors")


def ours(source: Path, target: Path, format: str) -> tuple[float, float, float]:
    """Seconds in the call, seconds in the whole process, and its peak of resident memory in GB."""
    command = [sys.executable, "-c", PROGRAM, source, target, format]
    start = time.perf_counter()
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    process = time.perf_counter() - start
    shutil.rmtree(target)
    call, peak = map(float, printed.split()[-2:])
    return call, process, peak * 1024 / 1e9


def theirs(layer: dict[str, np.ndarray], format: str) -> float:
    scheme = preset_name_to_scheme(f"{format.upper()}A16", ["Linear"])
    compressor = BaseCompressor.get_value_from_registry(THEIR_NAMES[format])
    start = time.perf_counter()
    for x in layer.values():
        weight = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        groups = weight.unflatten(1, (-1, scheme.weights.group_size))
        least, most = groups.amin(-1), groups.amax(-1)
        divisor = generate_gparam(least.min(), most.max()) if format == "nvfp4" else None
        scale, _ = calculate_qparams(least, most, scheme.weights, divisor)
        state = {"weight": weight, "weight_scale": scale, "weight_global_scale": divisor}
        compressor.compress(state, scheme)
    return time.perf_counter() - start


def main() -> None:
    rng = np.random.default_rng(0)
    layer = {
        name: (0.02 * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)
        for name, shape in SHAPES.items()
    }
    megabytes = sum(x.nbytes for x in layer.values()) / 1e6
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as scratch:
        write(Path(source), layer)
        print(f"{LAYERS * megabytes / 1e3:.1f} GB, {machine()}")
        for format in THEIR_NAMES:
            rounds = [
                (ours(Path(source), Path(scratch, format), format), theirs(layer, format))
                for _ in range(3)
            ]
            (call, process, memory), their_seconds = map(min, zip(*rounds, strict=True))
            our_rate, their_rate = LAYERS * megabytes / call, megabytes / their_seconds
            print(
                f"{format}: convert {our_rate:.0f} MB/s ({our_rate * call / process:.0f} with "
                f"imports) in {memory:.2f} GB, compressed-tensors {their_rate:.0f} MB/s: "
                f"{our_rate / their_rate:.1f} times"
            )


if __name__ == "__main__":
    main()
