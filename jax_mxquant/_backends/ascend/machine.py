"""Whether this machine can run the custom calls: the handlers are registered, and one is tried."""

import functools
import importlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends as live_backends

from jax_mxquant._backends.ascend import calls, quantize
from jax_mxquant._backends.kernel import Obstacle
from jax_mxquant._spec.formats import E4M3FN
from jax_mxquant._spec.requests import Quantize
from jax_mxquant._spec.schemes import Blocks, Scheme

_NOT_INSTALLED = "FAILED_PRECONDITION"  # the code of a handler's error that installing would cure


@functools.cache
def obstacle(platforms: tuple[str, ...], handlers: str) -> Obstacle | None:
    """This runs at the first lowering, so that a handler cannot break the start of a backend."""
    clients = [client for client in live_backends().values() if client.platform in platforms]
    if not clients:
        return None  # The program is only being lowered for another machine.
    try:
        library = importlib.import_module(handlers).library
        capsules = {name: jax.ffi.pycapsule(getattr(library, name)) for name in calls.TARGETS}
    except (ImportError, OSError, AttributeError) as error:
        return Obstacle(
            f"this version's Ascend handler is not installed ({error}). Run `pip install ./ffi` in "
            "a checkout of jax_mxquant",
            is_curable=True,
        )
    try:
        for platform in platforms:
            for name, capsule in capsules.items():
                jax.ffi.register_ffi_target(name, capsule, platform=platform)
    except Exception as error:  # It comes from the plugin's own hook, and may be of any kind.
        return Obstacle(f"the Ascend plugin did not register the handler ({error!r})")
    # A registration may only be queued. A new thread is outside the caller's trace and mesh.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_first_call, clients[0]).result()


def _first_call(client: Any) -> Obstacle | None:
    request = Quantize((Scheme(E4M3FN, Blocks((-1,), 32)),), in_pairs=True)
    for dtype in (jnp.bfloat16, jnp.float32):
        try:
            x = jax.device_put(np.ones((1, 64), dtype), client.local_devices()[0])
            [result] = jax.jit(functools.partial(quantize.run, request))(x)
            y, scale = (np.asarray(each).view(np.uint8) for each in result.in_order())
        except Exception as error:  # likewise
            reason = str(error).strip().partition("\n")[0]
            if dtype == jnp.float32:  # The betas of 9.1 have every operator, but not that.
                reason = f"this CANN takes no float32 ({reason}). Upgrade to CANN 9.1.0 or newer"
            return Obstacle(reason, is_curable=dtype == jnp.float32 or _NOT_INSTALLED in reason)
        if (y != 0x78).any() or (scale != 127 - 8).any():  # 1 is 256 times 2^-8.
            return Obstacle("a first custom call left wrong bytes")
    return None
