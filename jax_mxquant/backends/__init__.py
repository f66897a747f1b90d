"""The one place where a backend is chosen."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.core import ShapedArray

from jax_mxquant import sharding
from jax_mxquant.backends import xla
from jax_mxquant.backends.ascend import AscendKernel
from jax_mxquant.backends.gpu import GpuKernel
from jax_mxquant.backends.kernel import Kernel, Target
from jax_mxquant.task import Task

KERNELS: dict[str, Kernel] = {"gpu": GpuKernel(), "ascend": AscendKernel()}


def choose(backend: str | None, task: Task, x: ShapedArray, target: Target) -> str:
    """The name of the backend that runs. One that was asked for by name runs or raises."""
    if backend is None:
        # An exported program may hold only the custom calls that JAX knows.
        kernels = {} if target.for_export else KERNELS
        automatic = (name for name, kernel in kernels.items() if kernel.automatic)
        return next((name for name in automatic if not _refusal(name, task, x, target)), "xla")
    if backend != "xla" and (reason := _refusal(backend, task, x, target)):
        raise ValueError(
            f"backend={backend!r} cannot run {task.form} on {x.str_short()}: {reason}. "
            "With backend=None this call runs in pure JAX."
        )
    return backend


def run(
    backend: str, task: Task, results: Sequence[ShapedArray], x: Array, *seeds: Array
) -> list[Array]:
    def compute(x: Array, seeds: Array | None = None) -> list[Array]:
        return (xla if backend == "xla" else KERNELS[backend]).run(task, x, seeds)

    if backend == "xla":
        return sharding.automatically(compute, list(results), x, *seeds)
    return sharding.shard_by_shard(compute, results, _granules(task, jax.typeof(x)), x, *seeds)


def _granules(task: Task, x: ShapedArray) -> list[int]:
    return [task.granule(axis) for axis in range(-x.ndim, 0)]


def _refusal(backend: str, task: Task, x: ShapedArray, target: Target) -> str | None:
    kernel = KERNELS[backend]
    if len(target.platforms) > 1 or target.platforms[0] not in kernel.platforms:
        return (
            f"it runs on the platform {kernel.platforms[0]!r} alone, and this program is lowered "
            f"for {', '.join(map(repr, target.platforms))}"
        )
    if target.partitioned:
        return "automatic mesh axes would gather x for it; use explicit axes or shard_map"
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return "it needs a static shape"
    if not x.size:
        return "it takes no empty array"
    shard = sharding.shard_shape(x, _granules(task, x))
    if shard != x.shape and task.scheme.round_mode == "stochastic":
        return "it rounds stochastically only on whole arrays, or inside shard_map"
    return kernel.refusal(task, ShapedArray(shard, x.dtype))
