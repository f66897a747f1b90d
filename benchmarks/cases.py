"""A benchmark case: our call, the peers', and one pass over the same bytes."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_mxquant as mx

AXES: dict[str, Any] = {"rows": -1, "columns": -2, "tiles": (-2, -1), "middle": -3}
_QWIX_TYPES = {
    ("e4m3fn", 32): "mxfp8",
    ("e4m3fn", 16): "mxfp8_16",
    ("e2m1", 32): "mxfp4",
    ("nvfp4", 16): "nvfp4",
}
_TORCHAO_TYPES = {
    ("e4m3fn", 32): "float8_e4m3fn",
    ("e2m1", 32): "float4_e2m1fn_x2",
    ("nvfp4", 16): "float4_e2m1fn_x2",
}
QUANTIZING = ("operator", "quantize")


class Program(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def jitted(self) -> Callable[[], Any]:
        return partial(jax.jit(self.function), *self.operands)


@functools.lru_cache(maxsize=2)
def normal(shape: tuple[int, ...], dtype: str, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype))


@dataclasses.dataclass(frozen=True)
class Case:
    call: str
    format: str = "e4m3fn"
    walk: str = "rows"
    shape: tuple[int, ...] = (4096, 4096)
    dtype: str = "bfloat16"
    block_size: int = 32
    round_mode: str = "rint"
    interface: str = "jit"  # or "eager", "vmap", or "step": on a value computed in the same program

    def __str__(self) -> str:
        fields = dataclasses.fields(self)[4:]
        unusual = [str(getattr(self, f.name)) for f in fields if getattr(self, f.name) != f.default]
        return " ".join(
            [self.call, self.format, self.walk, "x".join(map(str, self.shape)), *unusual]
        )

    @property
    def is_fp4(self) -> bool:
        return self.format in ("e2m1", "e1m2", "nvfp4")

    def ours(self, backend: str | None) -> Program:
        x, format = normal(self.shape, self.dtype), self.format
        options = {"block_size": self.block_size, "round_mode": self.round_mode, "backend": backend}
        if self.round_mode == "stochastic":
            options["key"] = jax.random.key(0)
        if self.call.startswith("matmul"):
            recipe = mx.MXFP4 if self.is_fp4 else mx.MXFP8
            return self._product(partial(mx.matmul, recipe=recipe, key=jax.random.key(0)))
        if self.call == "operator" and self.walk == "tiles":
            del options["block_size"]
            return self._through_interface(
                partial(mx.dynamic_block_mx_quant, dst_type=format, **options), x
            )
        if self.call != "quantize_dual":
            options["axis"] = AXES[self.walk]
        if self.call in ("dequantize", "mT"):
            function = mx.dequantize if self.call == "dequantize" else lambda q: q.mT
            return self._through_interface(function, mx.quantize(x, format, **options))
        function = mx.dynamic_mx_quant if self.call == "operator" else getattr(mx, self.call)
        return self._through_interface(lambda x: function(x, format, **options), x)

    def peers(self) -> dict[str, Callable[[], Any]]:
        qwix = self.qwix()
        calls = {"qwix": qwix and qwix.jitted(), "torchao": self.torchao()}
        return {name: call for name, call in calls.items() if call}

    def qwix(self) -> Program | None:
        """None where qwix is not installed, or cannot do the case."""
        qtype = _QWIX_TYPES.get((self.format, self.block_size))
        if not importlib.util.find_spec("qwix") or not qtype or self.round_mode != "rint":
            return None
        import qwix

        def quantize(x: jax.Array, axis: Any = AXES[self.walk]) -> Any:
            tiled = {int(each) % x.ndim: self.block_size for each in np.atleast_1d(axis)}
            others = [each for each in range(x.ndim) if each not in tiled]
            return qwix.quantize(x, qtype, channelwise_axes=others, tiled_axes=tiled)

        def matmul(x: jax.Array, w: jax.Array) -> jax.Array:
            return qwix.dot_general(quantize(x, -1), quantize(w, -2), (((1,), (0,)), ((), ())))

        x = normal(self.shape, self.dtype)
        functions = {
            "operator": quantize,
            "quantize": quantize,
            "quantize_dual": lambda x: (quantize(x, -1), quantize(x, -2)),
            "fake_quantize": lambda x: qwix.dequantize(quantize(x)),
        }
        try:
            if self.call == "matmul":
                program = self._product(matmul)
            elif self.call == "dequantize":
                program = self._through_interface(qwix.dequantize, jax.jit(quantize)(x))
            elif self.call == "mT":
                program = self._through_interface(lambda q: q.mT, jax.jit(quantize)(x))
            elif self.call in functions:
                program = self._through_interface(functions[self.call], x)
            else:
                return None
            jax.eval_shape(program.function, *program.operands)
        except ValueError:  # a ragged shape
            return None
        return program

    def torchao(self) -> Callable[[], Any] | None:
        """Compiled. None where torchao is not installed, or cannot do the case."""
        is_whole = self.shape[-1] % self.block_size == 0 and math.prod(self.shape) >= 10**6
        is_plain = (self.walk, self.round_mode, self.interface) == ("rows", "rint", "jit")
        is_known = (self.format, self.block_size) in _TORCHAO_TYPES and self.dtype != "float16"
        is_here = importlib.util.find_spec("torchao") and jax.default_backend() == "cpu"
        if not (is_here and is_whole and is_plain and is_known):
            return None
        import torch
        from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

        element, dtype = (
            getattr(torch, name)
            for name in (_TORCHAO_TYPES[self.format, self.block_size], self.dtype)
        )

        def quantize(x: Any) -> Any:
            if self.format != "nvfp4":
                return mx_tensor.to_mx(x, element, 32)
            scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
            return scale, nvfp4_tensor.nvfp4_quantize(x, 16, scale)

        def dequantize(scale: Any, data: Any) -> Any:
            return mx_tensor.to_dtype(data, scale, element, 32, dtype)

        x = torch.tensor(np.asarray(normal(self.shape, self.dtype), np.float32)).to(dtype)
        torch.compiler.reset()  # or the second shape would get a slower, dynamic program
        if self.call in QUANTIZING:
            return partial(torch.compile(quantize), x)
        if self.call == "dequantize" and self.format != "nvfp4":
            return partial(torch.compile(dequantize), *quantize(x))
        if self.call == "fake_quantize" and self.format != "nvfp4":
            return partial(torch.compile(lambda x: dequantize(*quantize(x))), x)
        return None

    def one_pass(self) -> Program:
        """Reads as many bytes as the elements in, and writes as many as the elements out.

        For a product, it is the plain product.
        """
        if self.call.startswith("matmul"):
            return self._product(jnp.matmul)
        wide, narrow = 8 * jnp.dtype(self.dtype).itemsize, 4 if self.is_fp4 else 8
        read, *written = {
            "dequantize": (narrow, wide),
            "mT": (narrow, narrow),
            "fake_quantize": (wide, wide),
            "quantize_dual": (wide, narrow, narrow),
            "error_report": (wide,),
        }.get(self.call, (wide, narrow))
        # Whole bytes hold FP4 in pairs, and the widest word that JAX has by default is 32 bits.
        pair = 2 if 4 in (read, *written) else 1

        def words(bits: int) -> tuple[int, str]:
            return max(pair * bits // 32, 1), f"uint{min(pair * bits, 32)}"

        def copy(x: jax.Array) -> Any:
            word = functools.reduce(jnp.bitwise_xor, list(x))
            if not written:
                return word.reshape(-1, self.shape[-1]).T.max(1)
            return [
                jnp.broadcast_to((word + 1 + i).astype(words(bits)[1]), (words(bits)[0], word.size))
                for i, bits in enumerate(written)
            ]

        rows, dtype = words(read)
        return Program(copy, (jnp.ones((rows, math.prod(self.shape) // pair), dtype),))

    def _through_interface(self, function: Callable[[Any], Any], operand: Any) -> Program:
        if self.interface == "step":
            return Program(lambda x: function(jax.nn.relu(x) * x), (operand,))
        return Program(jax.vmap(function) if self.interface == "vmap" else function, (operand,))

    def _product(self, matmul: Callable[..., jax.Array]) -> Program:
        """The shape is that of x, and the weight is square."""

        def with_gradients(x: jax.Array, w: jax.Array) -> Any:
            out, pullback = jax.vjp(matmul, x, w)
            return out, pullback(out)

        operands = normal(self.shape, self.dtype), normal(self.shape[-1:] * 2, self.dtype, 1)
        return Program(matmul if self.call == "matmul" else with_gradients, operands)
