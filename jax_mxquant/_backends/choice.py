"""The one place where a backend is chosen. Every primitive is lowered through it."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
from jax.core import ShapedArray

from jax_mxquant._backends import matrices, sharding
from jax_mxquant._backends.ascend import AscendKernel
from jax_mxquant._backends.gpu import GpuKernel
from jax_mxquant._backends.kernel import Kernel, Multiplier
from jax_mxquant._backends.matrices import Side
from jax_mxquant._backends.xla.dequantize import dequantize
from jax_mxquant._backends.xla.dot import dot
from jax_mxquant._backends.xla.quantize import quantize, round_trip
from jax_mxquant._compat import Target
from jax_mxquant._spec.products import LHS, RHS, Dot
from jax_mxquant._spec.requests import Dequantize, Quantize, Request, RoundTrip

KERNELS: dict[str, Kernel] = {"gpu": GpuKernel(), "ascend": AscendKernel()}
_ELEMENTWISE: dict[type, Callable[..., Any]] = {
    Quantize: quantize,
    RoundTrip: round_trip,
    Dequantize: dequantize,
}


def choose(backend: str | None, request: Request, operands: Any, target: Target) -> str:
    """The name of the backend that runs, given the operands' types.

    One that was asked for by name runs or raises. But a product on a GPU is XLA's own in any case,
    so there the name stands for its quantizing, and tensor cores are used where they can be.
    """
    if backend is None:
        # An exported program may hold only the custom calls that JAX knows.
        names = () if target.for_export or isinstance(request, Dequantize) else KERNELS
        return next((name for name in names if _suits(name, request, operands, target)), "xla")
    if backend == "xla":
        return backend
    kernel = KERNELS[backend]
    reason = _elsewhere(kernel, target)
    if not reason and isinstance(request, Dot) and not kernel.multiplier.is_custom_call:
        return "xla" if _refusal(kernel, request, operands, target) else backend
    if not reason and (obstacle := kernel.obstacle(target)):
        reason = obstacle.reason
    if reason := reason or _refusal(kernel, request, operands, target):
        shown = operands[: 2 if isinstance(request, Dot) else 1]
        types = ", ".join(leaf.str_short() for leaf in jax.tree.leaves(shown))
        raise ValueError(
            f"backend={backend!r} cannot run {request.name} on {types}: {reason}. "
            "With backend=None this call runs in pure JAX."
        )
    return backend


def multiplier(chosen: str) -> Multiplier | None:
    return None if chosen == "xla" else KERNELS[chosen].multiplier


def expects_pairs(backend: str | None) -> bool:
    """Whether products will probably want paired scales. Only lowering will tell."""
    if backend is not None:
        return backend != "xla" and KERNELS[backend].multiplier.takes_pairs
    here = (k.multiplier for k in KERNELS.values() if jax.default_backend() in k.platforms)
    return any(each.automatic and each.takes_pairs for each in here)


def run(backend: str, request: Request, target: Target, results: Any, *operands: Any) -> Any:
    """Traces a request, whose results are to have the types `results`."""
    if isinstance(request, Dot):
        unit = multiplier(backend)
        return dot(request, target, unit.multiply if unit else None, results, *operands)
    if backend == "xla":
        walk = partial(_ELEMENTWISE[type(request)], request, target)
        return sharding.automatically(walk, results, *operands)
    granules = _granules(request, operands[0].ndim)
    compute = partial(KERNELS[backend].run, request)
    return sharding.shard_by_shard(compute, results, granules, *operands)


def _suits(name: str, request: Request, operands: Any, target: Target) -> bool:
    kernel, is_product = KERNELS[name], isinstance(request, Dot)
    is_automatic = kernel.multiplier.automatic if is_product else kernel.automatic
    if (
        not is_automatic
        or _elsewhere(kernel, target)
        or _refusal(kernel, request, operands, target)
    ):
        return False
    if is_product and not kernel.multiplier.is_custom_call:
        return True
    obstacle = kernel.obstacle(target)
    if obstacle and obstacle.is_curable:
        _warn_once(f"jax_mxquant uses pure JAX in place of backend={name!r}: {obstacle.reason}.")
    return obstacle is None


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _elsewhere(kernel: Kernel, target: Target) -> str | None:
    if len(target.platforms) == 1 and target.platforms[0] in kernel.platforms:
        return None
    return (
        f"it runs on the platform {kernel.platforms[0]!r} alone, and this program is lowered "
        f"for {', '.join(map(repr, target.platforms))}"
    )


def _refusal(kernel: Kernel, request: Any, operands: Any, target: Target) -> str | None:
    """Why a kernel cannot run this request, if it cannot."""
    if target.partitioned:
        return "automatic mesh axes would gather x for it; use explicit axes or shard_map"
    if isinstance(request, Dot):
        if any(jax.export.is_symbolic_dim(leaf.size) for leaf in jax.tree.leaves(operands)):
            return "it needs a static shape"
        sides = Side.of(request, LHS, operands[LHS]), Side.of(request, RHS, operands[RHS])
        return matrices.refusal(request, sides) or kernel.multiplier.refusal(request, sides, target)
    x, format = operands[0], request.schemes[0].format
    if format not in kernel.formats:
        return f"it takes {', '.join(map(str, kernel.formats))}, and no {format}"
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return "it needs a static shape"
    if not x.size:
        return "it takes no empty array"
    shard = sharding.shard_shape(x, _granules(request, x.ndim))
    if shard != x.shape and request.schemes[0].round_mode == "stochastic":
        return "it rounds stochastically only on whole arrays, or inside shard_map"
    return kernel.refusal(request, ShapedArray(shard, x.dtype))


def _granules(request: Any, ndim: int) -> list[int]:
    return [request.granule(axis) for axis in range(-ndim, 0)]
