"""One weight as each tool stores it, built from the oracle by the tools' definitions."""

import itertools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import safetensors
from safetensors.numpy import save_file
from support import normal

E4M3, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
# No two blocks that lie near each other have the same scale.
_SPREAD = np.exp2(np.random.default_rng(1).integers(-3, 4, (2, 136, 12))).repeat(16, -1)
STACK = (normal((2, 136, 192), np.float32) * _SPREAD).astype(np.float32)
MATRIX = STACK[0]


class Sample(NamedTuple):
    """The tensors of the layer "l", and the values of "l.weight"."""

    tensors: dict[str, Any]
    values: np.ndarray
    metadata: dict[str, str] | None = None
    config: dict[str, Any] | None = None

    def write(self, folder):
        tensors = {f"l.{name}": np.array(each, order="C") for name, each in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", self.metadata)
        if self.config:
            (folder / "config.json").write_text(json.dumps(self.config))
        return folder


def contents(file):
    tensors = dict(safetensors.deserialize(file.read_bytes()))
    return safetensors.safe_open(file, "np").metadata(), tensors


def assert_values(q, expected):
    """Decodes by the oracle, which needs no compiling."""
    data, scale, *lines = map(np.asarray, jax.tree.leaves(q))
    codes = data.view(np.uint8)
    if q.format in ("e2m1", "nvfp4"):
        codes = np.stack([codes % 16, codes // 16], -1).reshape(q.shape)
    if lines:
        whole = scale.view(E4M3).astype(np.float32) * lines[0]
        got = oracle.nvfp4_values(codes, oracle.spread(whole, q.shape, -1, 16), np.float32)
    else:
        each = oracle.spread(scale, q.shape, q.axis, q.block_size)
        got = oracle.values(codes, q.format, each, np.float32)
    np.testing.assert_array_equal(got, expected)


def swizzle(scales):
    *leading, rows, columns = scales.shape
    down, across = -(-rows // 128), -(-columns // 4)
    tiles = np.zeros((*leading, down, across, 512), np.uint8)
    for r, c in itertools.product(range(rows), range(columns)):
        tiles[..., r // 128, c // 4, 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales[
            ..., r, c
        ]
    return tiles.reshape(*leading, 128 * down, 4 * across)


def pack_sixes(codes):
    bits = np.unpackbits(codes[..., None], -1, count=6, bitorder="little")
    return np.packbits(bits.reshape(*codes.shape[:-1], -1), -1, bitorder="little")


def mx(
    format, pack, scales="weight_scale", order=np.asarray, x=MATRIX, elements="weight", **blocks
):
    data, scale = oracle.quantize(x, format, **blocks)
    tensors = {elements: pack(data), scales: order(scale)}
    return Sample(tensors, oracle.fake_quantize(x, format, **blocks))


def nvfp4(tensor_scale, pack=np.asarray, order=np.asarray, x=MATRIX, elements="weight"):
    data, scale, lines = oracle.quantize(x, "nvfp4")
    tensors = {elements: pack(data), "weight_scale": order(scale).view(E4M3)}
    return Sample(tensors | {tensor_scale: lines[..., 0, 0]}, oracle.fake_quantize(x, "nvfp4"))


def typed(dtype):
    return lambda raw: raw.view(dtype)


def _mlx_nvfp4():
    codes, scale, *_ = oracle.nvfp4(MATRIX)
    each = oracle.spread(scale.view(E4M3).astype(np.float32), MATRIX.shape, -1, 16)
    tensors = {"weight": oracle.pack(codes, "e2m1").view("<u4"), "scales": scale}
    return Sample(tensors, oracle.nvfp4_values(codes, each, np.float32))


def _divided():
    """Inverting this divisor twice gives another."""
    (data, scale), divisor = _mlx_nvfp4().tensors.values(), np.float32([7.0])
    assert 1 / (1 / divisor) != divisor
    codes = oracle.nvfp4(MATRIX)[0]
    each = oracle.spread(scale.view(E4M3).astype(np.float32) * (1 / divisor), MATRIX.shape, -1, 16)
    tensors = {"weight_packed": data.view(np.uint8), "weight_scale": scale.view(E4M3)}
    values = oracle.nvfp4_values(codes, each, np.float32)
    return Sample(tensors | {"weight_global_scale": divisor}, values)


def quark(default, **layers):
    schemes = {pattern: {"weight": {"dtype": dtype}} for pattern, dtype in layers.items()}
    config = {"global_quant_config": {"weight": {"dtype": default}}, "layer_quant_config": schemes}
    return {"quantization_config": {"quant_method": "quark", **config}}


def comfy(sample, **entry):
    marker = np.frombuffer(json.dumps(entry).encode(), np.uint8)
    return sample._replace(tensors=sample.tensors | {"comfy_quant": marker})


def torchao(sample, **fields):
    fields = {"elem_dtype": {"_data": "float8_e4m3fn"}, "block_size": 32} | fields
    entry = {"_type": "MXTensor", "_data": fields, "_tensor_data_names": ["qdata", "scale"]}
    tensors = dict(zip(("_weight_qdata", "_weight_scale"), sample.tensors.values(), strict=True))
    return Sample(tensors, sample.values, {"l.weight": json.dumps(entry)})


FP4 = mx("e2m1", np.asarray)
SWIZZLED = mx("e4m3fn", typed(E4M3), order=swizzle)
FP6 = mx("e3m2", pack_sixes)
_TILES = {"axis": (-2, -1), "order": typed(E8M0), "scales": "scale"}
SAMPLES = {
    "compressed-tensors MXFP6": mx("e2m3", pack_sixes, elements="weight_packed"),
    "compressed-tensors NVFP4": _divided(),
    "ModelOpt MXFP4": FP4._replace(config={"quantization_config": {"quant_method": "modelopt"}}),
    "ModelOpt NVFP4": nvfp4("weight_scale_2"),
    "ModelOpt NVFP4 experts": nvfp4("weight_scale_2", x=STACK * np.float32([[[1]], [[3]]])),
    "Quark E3M2": FP6._replace(config=quark("fp6_e3m2")),
    "Quark E2M3 by layer": mx("e2m3", pack_sixes)._replace(config=quark("fp6_e3m2", l="fp6_e2m3")),
    "DeepSeek FP4": mx("e2m1", typed(np.int8), "scale", typed(E8M0)),
    "DeepSeek tiles of 128": mx("e4m3fn", typed(E4M3), block_size=128, **_TILES),
    "DeepSeek tiles of 32": mx("e4m3fn", typed(E4M3), x=MATRIX[:, :100], **_TILES),
    "MiniMax": mx("e4m3fn", typed(E4M3), "weight_scale_inv"),
    "MLX MXFP4 experts": mx("e2m1", typed("<u4"), "scales", x=STACK),
    "MLX MXFP8": mx("e4m3fn", typed("<u4"), "scales"),
    "MLX NVFP4": _mlx_nvfp4()._replace(config={"quantization": {"mode": "nvfp4"}}),
    "torchao blocks of 16": torchao(mx("e4m3fn", typed(E4M3), block_size=16), block_size=16),
    "torchao swizzled": torchao(SWIZZLED, is_swizzled_scales=True),
    "ComfyUI MXFP8": comfy(SWIZZLED, format="mxfp8"),
    "ComfyUI with no padding": comfy(
        mx("e4m3fn", typed(E4M3), order=swizzle, x=STACK[:, :128, :128]), format="mxfp8"
    ),
    "ComfyUI NVFP4": nvfp4(
        "weight_scale_2", lambda data: data % 16 * 16 + data // 16, swizzle
    )._replace(metadata={"_quantization_metadata": '{"layers": {"l": {"format": "nvfp4"}}}'}),
}
