"""What the Ascend handler adds to an empty custom call, on the CPU with an idle double of CANN."""

import ctypes
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from timing import best_times, machine

import jax_mxquant as mx
from jax_mxquant._backends.ascend import calls

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from backends.ascend import double

EMPTY_HANDLER = """
#include "xla/ffi/api/ffi.h"
XLA_FFI_DEFINE_HANDLER_SYMBOL(Empty, [](auto...) { return xla::ffi::Error::Success(); },
    xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
"""
CALLS = 200  # in one program, so that its dispatch does not count


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        double.build(folder, "-O3")
        cann = double.install(folder)
        mx.quantize([1.0] * 32, "e2m1", backend="double")  # Its first call must be right.
        cann.set(idle=1)
        (folder / "empty.cc").write_text(EMPTY_HANDLER)
        double.compile_library(folder / "empty.so", [folder / "empty.cc"], "-O3")
        empty = ctypes.CDLL(str(folder / "empty.so")).Empty
        jax.ffi.register_ffi_target("empty", jax.ffi.pycapsule(empty))

        print(f"{machine()}, microseconds a call")
        x = jnp.ones((CALLS, 32, 64), jnp.bfloat16)
        q = mx.quantize(x, "e2m1")
        for target, operand, call in [
            ("TILES", x, partial(mx.dynamic_block_mx_quant, dst_type="e2m1")),
            ("AXIS", x, partial(mx.dynamic_mx_quant, dst_type="e2m1")),
            ("DUAL", x, partial(mx.quantize_dual, format="e2m1")),
            ("MATMUL", q, lambda q, backend: mx.einsum("mk,nk->mn", q, q, backend=backend)),
        ]:
            loop = partial(jax.lax.map, partial(call, backend="double"))
            real = jax.jit(loop).lower(operand).compile()
            jax.clear_caches()
            with mock.patch.object(calls, target, "empty"):  # Nothing else differs.
                idle = jax.jit(loop).lower(operand).compile()
            jax.clear_caches()
            assert '"empty"' in idle.as_text()
            assert getattr(calls, target) in real.as_text()
            times = best_times([partial(real, operand), partial(idle, operand)], rounds=20)
            handler, baseline = (1e6 * each / CALLS for each in times)
            added = handler - baseline
            print(f"{target.lower():8}empty call {baseline:.2f}, the handler adds {added:.2f}")


if __name__ == "__main__":
    main()
