"""A square bfloat16 `mx.matmul`, beside the plain product and `jax.nn.scaled_dot_general`."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
from cases import Program, normal
from timing import best_times, machine

import jax_mxquant as mx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="default: 2048 on a CPU, otherwise 8192")
    size = parser.parse_args().size or (2048 if jax.default_backend() == "cpu" else 8192)
    operands = tuple(normal((size, size), "bfloat16", seed) for seed in range(2))
    products = {
        "bfloat16": jnp.matmul,
        "MXFP8": mx.matmul,
        "MXFP4": partial(mx.matmul, recipe=mx.MXFP4),
        "jax.nn": partial(
            jax.nn.scaled_dot_general,
            dimension_numbers=(((1,), (0,)), ((), ())),
            preferred_element_type=jnp.bfloat16,
            configs=[jax.nn.get_scaled_dot_general_config("mxfp8")] * 3,
        ),
    }
    times = best_times([Program(each, operands).jitted() for each in products.values()])
    print(f"{size} cubed, {machine()}")
    for name, seconds in zip(products, times, strict=True):
        print(f"{name:9}{1e3 * seconds:9.2f} ms{seconds / times[0]:6.2f}x")


if __name__ == "__main__":
    main()
