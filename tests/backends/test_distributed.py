"""A data-parallel training step over two real processes equals the step in one."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import in_two_processes, join_processes, normal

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


def worker(address, rank, folder):
    join_processes(address, rank)
    assert (jax.device_count(), jax.local_device_count()) == (2, 1)
    rows = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    batch = jax.make_array_from_process_local_data(rows, np.split(BATCH, 2)[int(rank)])
    np.savez(f"{folder}/{rank}.npz", *map(np.asarray, step(WEIGHTS, batch)))
    jax.distributed.shutdown()


@pytest.mark.exhaustive
def test_two_processes(tmp_path):
    in_two_processes(__file__, tmp_path)
    for rank in range(2):
        with np.load(tmp_path / f"{rank}.npz") as saved:
            for got, expected, before in zip(
                saved.values(), step(WEIGHTS, BATCH), WEIGHTS, strict=True
            ):
                assert np.abs(got - before).max() > 1e-3
                np.testing.assert_allclose(got, expected, atol=1e-6)


if __name__ == "__main__":
    worker(*sys.argv[1:])
