"""The one place where a backend is chosen. Every primitive is lowered through it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.core import ShapedArray

from jax_mxquant._backends import sharding
from jax_mxquant._backends.ascend import AscendKernel
from jax_mxquant._backends.gpu.folding import GpuKernel
from jax_mxquant._backends.kernel import Kernel
from jax_mxquant._backends.xla.dequantize import dequantize
from jax_mxquant._backends.xla.dot import dot
from jax_mxquant._backends.xla.quantize import quantize, round_trip
from jax_mxquant._compat import Target
from jax_mxquant._spec.products import Dot
from jax_mxquant._spec.requests import Dequantize, Quantize, Request, RoundTrip

KERNELS: dict[str, Kernel] = {"gpu": GpuKernel(), "ascend": AscendKernel()}
_ELEMENTWISE: dict[type, Callable[..., Any]] = {
    Quantize: quantize,
    RoundTrip: round_trip,
    Dequantize: dequantize,
}


def choose(backend: str | None, request: Request, x: Any, target: Target) -> str:
    """The name of the backend that runs. One that was asked for by name runs or raises.

    `x` is the type of the request's first operand.
    """
    if backend is None:
        # An exported program may hold only the custom calls that JAX knows.
        kernels = {} if target.for_export else KERNELS
        automatic = (name for name, kernel in kernels.items() if kernel.automatic)
        return next((name for name in automatic if not refusal(name, request, x, target)), "xla")
    if backend != "xla" and (reason := refusal(backend, request, x, target)):
        types = ", ".join(leaf.str_short() for leaf in jax.tree.leaves(x))
        raise ValueError(
            f"backend={backend!r} cannot run {request.name} on {types}: {reason}. "
            "With backend=None this call runs in pure JAX."
        )
    return backend


def run(backend: str, request: Request, target: Target, results: Any, *operands: Any) -> Any:
    """Traces a request, whose results are to have the types `results`."""
    if backend == "xla" and isinstance(request, Dot):
        return dot(request, target, results, *operands)
    if backend == "xla":
        walk = partial(_ELEMENTWISE[type(request)], request, target)
        return sharding.automatically(walk, results, *operands)
    granules = _granules(request, operands[0].ndim)
    compute = partial(KERNELS[backend].run, request)
    return sharding.shard_by_shard(compute, results, granules, *operands)


def refusal(backend: str, request: Any, x: Any, target: Target) -> str | None:
    """Why a kernel cannot run a request, if it cannot."""
    kernel = KERNELS[backend]
    if type(request) not in kernel.requests:
        return "it has no kernel for that"
    if (format := request.schemes[0].format) not in kernel.formats:
        return f"it takes {', '.join(map(str, kernel.formats))}, and no {format}"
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
    shard = sharding.shard_shape(x, _granules(request, x.ndim))
    if shard != x.shape and request.schemes[0].round_mode == "stochastic":
        return "it rounds stochastically only on whole arrays, or inside shard_map"
    obstacle = kernel.obstacle(target)
    return obstacle.reason if obstacle else kernel.refusal(request, ShapedArray(shard, x.dtype))


def _granules(request: Any, ndim: int) -> list[int]:
    return [request.granule(axis) for axis in range(-ndim, 0)]
