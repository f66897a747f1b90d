"""A data-parallel training step over two real processes equals the step in one."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from support import normal, python

import jax_mxquant as mx

BATCH = normal((128, 48), jnp.float32)
WEIGHTS = normal((48, 64), jnp.float32, 1, std=0.2), normal((64, 48), jnp.float32, 2, std=0.2)


@jax.jit
def step(weights, batch):
    def loss(weights):
        x = batch
        for index, weight in enumerate(weights):
            x = jax.nn.relu(mx.matmul(x, weight, recipe=mx.MXFP4, key=jax.random.key(index)))
        return jnp.mean((x - batch) ** 2)

    return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights))


def worker(address, rank, output):
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, initialization_timeout=120
    )
    assert (jax.device_count(), jax.local_device_count()) == (2, 1)
    rows = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    batch = jax.make_array_from_process_local_data(rows, np.split(BATCH, 2)[rank])
    np.savez(output, *map(np.asarray, step(WEIGHTS, batch)))
    jax.distributed.shutdown()


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def launch(rank):
        return python(
            __file__, address, rank, tmp_path / f"{rank}.npz", env={"JAX_PLATFORMS": "cpu"}
        )

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(launch, range(2)))
    for rank, result in enumerate(results):
        assert result.returncode == 0, result.stderr
        with np.load(tmp_path / f"{rank}.npz") as saved:
            for got, expected, before in zip(
                saved.values(), step(WEIGHTS, BATCH), WEIGHTS, strict=True
            ):
                assert np.abs(got - before).max() > 1e-3
                np.testing.assert_allclose(got, expected, atol=1e-6)


if __name__ == "__main__":
    worker(sys.argv[1], int(sys.argv[2]), sys.argv[3])
