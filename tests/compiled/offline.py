"""Compiles for an NVIDIA GPU on a machine that has neither the GPU nor its driver.

    JAX_PLATFORMS=cpu TEST_SM=100 pytest tests/compiled

Without the first variable, JAX drops its CUDA plugin when it finds no GPU. The second is 90 for
Hopper or 100 for Blackwell, since Mosaic assembles for only one architecture in a process.
"""

import importlib.metadata
import os
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

SM = int(os.environ.get("TEST_SM", 90))
_PACKAGES = {"jax-cuda13-plugin", "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm"}
_INSTALLED = {each.name.replace("_", "-") for each in importlib.metadata.distributions()}

needs_compiler = pytest.mark.skipif(
    bool(_PACKAGES - _INSTALLED) or jax.config.jax_platforms != "cpu",
    reason="needs the extra cuda-check, and JAX_PLATFORMS=cpu",
)

# What XLA would ask the driver. The sizes are an H100's, and only steer its heuristics.
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
}


class Program(NamedTuple):
    executable: jax.stages.Compiled
    hlo: str  # after XLA's optimizations
    mosaic_ptx: list[str]  # one for each kernel
    xla_ptx: list[str]  # one for each module of XLA's own kernels


def compile_for(sm, function, *arguments):
    """Compiles for `sm`, which must be `SM` if there is a Mosaic kernel.

    The arguments are trees of arrays or types. jax 0.12 keeps the kernels that it has compiled, and
    then gives no PTX for them again.
    """
    capability = divmod(sm, 10)
    sharding = jax.sharding.make_single_device_sharding(_device(*capability))
    types = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    with tempfile.TemporaryDirectory() as mosaic, tempfile.TemporaryDirectory() as xla:
        # Mosaic looks for the architecture on the default device, which here is a CPU.
        with mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", return_value=capability):
            lowered = jax.jit(function).lower(*types)
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=mosaic):
            executable = lowered.compile({"xla_dump_to": xla, "xla_dump_emitter_re": "ptx|llvm"})
        return Program(executable, executable.as_text(), _ptx_in(mosaic), _ptx_in(xla))


def _device(major, minor):
    limits = " ".join(f"{name}: {value}" for name, value in _LIMITS.items())
    capability = f"major: {major} minor: {minor} feature_extension: ACCELERATED_FEATURES"
    description = (
        f'platform_name: "CUDA" device_description_str: "sm_{major}{minor}" '
        f"gpu_device_info {{ {limits} cuda_compute_capability {{ {capability} }} }}"
    )
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    return topology.devices[0]


def _ptx_in(folder):
    return [path.read_text() for path in sorted(Path(folder).glob("*.ptx"))]
