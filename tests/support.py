"""Inputs and comparisons that many tests share."""

import contextlib
import importlib
import os
import re
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import AxisType

ROOT = Path(__file__).parent.parent
DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
COLLECTIVES = re.compile(
    r"all[-_](gather|reduce|to[-_]all)|collective[-_]permute|reduce[-_]scatter"
)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs jax 0.11")


def normal(shape, dtype=jnp.bfloat16, seed=0, std=1.0):
    return (std * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def rough(shape, dtype=jnp.bfloat16, seed=0):
    """Rows of any magnitude that the dtype has, with ties, zeros, and now and then NaN."""
    rng, info = np.random.default_rng(seed), jnp.finfo(dtype)
    x = rng.standard_normal(shape)
    x = np.where(rng.random(shape) < 0.3, np.round(x * 8) / 8, x)
    exponent = rng.integers(info.minexp - info.nmant, info.maxexp - 6)
    x *= 2.0 ** (exponent + rng.integers(-8, 4, (*shape[:-1], 1)))
    special = rng.choice([np.nan, np.inf, -np.inf], shape)
    return np.where(rng.random(shape) < 0.5 / max(x.size, 500), special, x).astype(dtype)


def every_value(dtype):
    """All 16-bit values. For float32, a sample of those, and their neighbours on each side."""
    patterns = np.arange(2**16, dtype=np.uint16)
    if dtype != jnp.float32:
        return patterns.view(dtype)
    rng = np.random.default_rng(0)
    low = rng.choice([0, 1, 0xFFFF, 0x8000, *rng.integers(2**16, size=4)], 2**16)
    return (patterns.astype(np.uint32) << 16 | low.astype(np.uint32)).view(np.float32)


def under_maxima(dtype):
    """Every value in blocks with its neighbours, and in blocks whose maximum is further off."""
    values = every_value(dtype).reshape(-1, 16)
    info = jnp.finfo(dtype)
    top = np.nan_to_num(np.abs(oracle.float64(values)).max(-1, keepdims=True), posinf=0)
    rows = []
    for gap in (0, 1, 2, 3, 4, 6, 9, 15, 17, 19, 30, 33, 200):
        maximum = np.minimum(top * 2.0**gap, float(info.max)).astype(dtype)
        rows.append(np.concatenate([values, np.broadcast_to(maximum, values.shape)], -1))
    return np.concatenate(rows).reshape(-1, 256)


def block(values, dtype=jnp.bfloat16):
    """One block of 32, filled up with zeros."""
    return np.pad(np.array(values, np.float64), (0, 32 - len(values))).astype(dtype)


def as_bytes(x):
    return np.ascontiguousarray(x).view(np.uint8)


def assert_same_bytes(got, expected):
    got, expected = jax.tree.leaves(got), jax.tree.leaves(expected)
    assert [each.shape for each in got] == [each.shape for each in expected]
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_array_equal(as_bytes(one), as_bytes(other))


@contextlib.contextmanager
def skip_if_refused(backend):
    """What each backend takes is pinned by its own tests, so these skips hide nothing."""
    try:
        yield
    except ValueError as error:
        if backend == "xla" or f"backend={backend!r} cannot run" not in str(error):
            raise
        pytest.skip(f"the {backend} backend does not take this call")


def import_nnx():
    try:
        return importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        pytest.skip(f"flax.nnx does not import on jax {jax.__version__}: {error}")


def lowered(function, *arguments, platform):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def python(*arguments, env=None, **options):
    """Runs a fresh interpreter, which can import the modules of this folder."""
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=240, **options
    )


def with_peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def in_two_processes(program, *arguments):
    """Runs a file twice at once, with the arguments of `join_processes` before the given ones."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def launch(rank):
        return python(program, address, rank, *arguments, env={"JAX_PLATFORMS": "cpu"})

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(launch, range(2)):
            assert result.returncode == 0, result.stderr


def join_processes(address, rank):
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, initialization_timeout=120
    )


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), MESHES[kind], devices=jax.devices("cpu"))
