import errno
import json
import os
import pickle
import struct

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import safetensors
from safetensors.numpy import load_file
from support import as_bytes, assert_same_bytes, python

import jax_mxquant as mx
from checkpoint.samples import (
    BLOCKS,
    FP8,
    FP8_SCALES,
    PACKED,
    SCALES,
    W,
    assert_loads,
    fp4,
)
from checkpoint.writers import contents
from jax_mxquant import checkpoint


@pytest.mark.parametrize(
    ("layout", "format", "expected"),
    [
        ("gpt-oss", "e2m1", {"a.weight_blocks": BLOCKS, "a.weight_scales": SCALES}),
        ("compressed-tensors", "e2m1", {"a.weight_packed": PACKED, "a.weight_scale": SCALES}),
        ("compressed-tensors", "e4m3fn", {"a.weight": FP8, "a.weight_scale": FP8_SCALES}),
    ],
)
def test_save(layout, format, expected, file):
    tensors = {"a.weight": mx.quantize(W, format)}
    checkpoint.save(file, tensors, layout)
    stored = {
        name: (tuple(each["shape"]), bytes(each["data"]))
        for name, each in safetensors.deserialize(file.read_bytes())
    }
    assert stored == {
        name: (each.shape, as_bytes(each).tobytes()) for name, each in expected.items()
    }
    assert_same_bytes(checkpoint.load(file), tensors)


@pytest.mark.parametrize(
    ("layout", "make", "message"),
    [
        ("gpt-oss", lambda: {"w": mx.quantize(W, "e4m3fn")}, "'w': .* only e2m1; got"),
        ("gpt-oss", lambda: {"w": mx.quantize(W, "e1m2")}, "'w': .* only e2m1; got"),
        (None, lambda: {"w": mx.quantize(W, "nvfp4", block_size=32)}, "'w': .* only e2m1; got"),
        ("gpt-oss", lambda: {"w": fp4(axis=0)}, "'w': .* whole blocks of 32 along the last"),
        ("gpt-oss", lambda: {"w": fp4(block_size=16)}, "'w': .* whole blocks of 32"),
        ("gpt-oss", lambda: {"w": fp4(W[:, :40])}, "'w': .* whole blocks of 32"),
        ("gpt-oss", lambda: {"w": fp4(), "w_scales": W}, "duplicate name 'w_scales'"),
        ("gpt-oss", lambda: {"w_blocks": BLOCKS, "w_scales": SCALES}, "'w_blocks' would not load"),
        ("gpt-oss", lambda: {"w": {"nested": W}}, "'w' must be an MXArray, .* got dict"),
        ("gpt-oss", lambda: {"w": np.array(["text"])}, "'w': safetensors cannot hold"),
        ("gpt-oss", lambda: {"w": jax.random.key(0)}, "'w': safetensors cannot hold"),
        ("gpt-oss", lambda: {"__metadata__": W}, "name must be a string other than"),
        ("compressed-tensors", lambda: {"w": fp4()}, r"'w': .* named LAYER\.weight"),
        ("compressed-tensors", lambda: {"a.weight": fp4(W[None])}, "'a.weight': .* only matrices"),
        ("gguf", lambda: {"w": W}, "layout must be one of .* got 'gguf'"),
    ],
)
def test_save_refuses_and_keeps_the_old_file(layout, make, message, file):
    file.write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        checkpoint.save(file, make(), layout)
    assert [(each, each.read_bytes()) for each in file.parent.iterdir()] == [(file, b"old")]


def test_a_failed_write_keeps_the_old_file(file, monkeypatch):
    def disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device", "the draft")

    file.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"model\.safetensors could not be written: No .* device$"):
        checkpoint.save(file, {"w": W})
    assert [(each, each.read_bytes()) for each in file.parent.iterdir()] == [(file, b"old")]


def test_the_next_save_clears_away_a_killed_one(file):
    program = """
import os, sys, numpy
from jax_mxquant import checkpoint
os.fsync = lambda _: os._exit(9)
checkpoint.save(sys.argv[1], {"w": numpy.ones(1000)})
"""
    file.write_bytes(b"old")
    assert python("-c", program, file).returncode == 9
    [draft] = set(file.parent.iterdir()) - {file}
    assert draft.name.startswith(file.name)
    assert file.read_bytes() == b"old"
    checkpoint.save(file.with_name("next.safetensors"), {"w": W})
    assert sorted(os.listdir(file.parent)) == [file.name, "next.safetensors"]


def test_a_save_leaves_a_running_one_alone(file, monkeypatch):
    def save_meanwhile(_):
        monkeypatch.undo()
        checkpoint.save(file, {"inner": W})

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    checkpoint.save(file, {"outer": W})
    assert (list(checkpoint.load(file)), os.listdir(file.parent)) == (["outer"], [file.name])


def test_the_longest_file_name(tmp_path):
    checkpoint.save(tmp_path / ("é" * 127), {"w": W})
    assert_same_bytes(checkpoint.load(tmp_path / ("é" * 127))["w"], W)


def test_saving_over_the_loaded_file_keeps_data_and_permissions(file):
    checkpoint.save(file, {"w": fp4(), "bias": W[0]})
    (file.parent / "ordinary").touch()
    assert file.stat().st_mode == (file.parent / "ordinary").stat().st_mode
    os.chmod(file, 0o640)
    checkpoint.save(file, checkpoint.load(file))
    assert_loads(file)
    assert file.stat().st_mode & 0o777 == 0o640


def write_raw(file, tensors, metadata):
    """Writes zeros, for each name's (dtype, shape, bytes)."""
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, (dtype, shape, size) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + np.random.default_rng(0).bytes(end))


@pytest.mark.parametrize("metadata", [None, {"licence": "MIT ©", "format": "flax"}])
@pytest.mark.parametrize(
    "carry",
    [
        lambda loaded: loaded,
        lambda loaded: loaded.copy(),
        lambda loaded: {} | loaded | {},
        lambda loaded: pickle.loads(pickle.dumps(loaded)),
        jax.device_get,
    ],
)
def test_save_of_load_is_the_same_file(carry, metadata, file):
    tensors = {
        "six": ("F6_E3M2", [4, 8], 24),
        "four": ("F4", [2, 3], 3),
        "wide": ("I64", [2], 16),
        "a.weight_packed": ("U8", [2, 16], 32),
        "a.weight_scale": ("F8_E8M0", [2, 1], 2),
        "experts.weight": ("F8_E4M3", [3, 2, 32], 192),
        "experts.weight_scale": ("U8", [3, 2, 1], 6),
        "b.weight.blocks": ("U8", [2, 1, 16], 32),
        "b.weight.scales": ("U8", [2, 1], 2),
        "c.weight": ("F8_E4M3", [2, 32], 64),
        "c.weight_scale": ("U8", [2, 1], 2),
        "c.comfy_quant": ("U8", [3], 3),
    }
    write_raw(file, tensors, metadata)
    before, loaded = contents(file), checkpoint.load(file)
    assert loaded.metadata == (metadata or {})
    assert sum(isinstance(each, mx.MXArray) for each in loaded.values()) == 3
    checkpoint.save(file, carry(loaded))
    assert contents(file) == before


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_an_array_comes_back_with_its_dtype(dtype, file):
    x = np.full((1, 32), 60000, dtype)
    checkpoint.save(file, {"w": fp4(x, scale_rule="rceil")})
    before = contents(file)
    checkpoint.save(file, checkpoint.load(file))
    assert contents(file) == before
    expected = oracle.fake_quantize(x, "e2m1", scale_rule="rceil")
    assert_same_bytes(mx.dequantize(checkpoint.load(file)["w"]), expected)


def test_the_default_layout_follows_the_name(file):
    checkpoint.save(file, {"a.weight": fp4(), "experts.weight": fp4(W[None]), "w": fp4()})
    elements = [name for name in sorted(load_file(file)) if "scale" not in name]
    assert elements == ["a.weight_packed", "experts.weight_blocks", "w_blocks"]


def test_metadata_is_text(file):
    with pytest.raises(TypeError, match="metadata must map strings to strings; got 'step': 7"):
        checkpoint.save(file, {"w": W}, metadata={"step": 7})
