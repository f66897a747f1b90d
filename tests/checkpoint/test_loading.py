import contextlib
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file
from support import assert_same_bytes, with_peak_memory

from checkpoint.samples import (
    BLOCKS,
    PACKED,
    SCALES,
    W,
    fp4,
)
from jax_mxquant import checkpoint


def test_every_dtype_comes_back_as_it_is(file):
    names = "bool uint8 int16 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float4_e2m1fn"
    tensors = {
        name: np.array([[1, 2], [4, 0.5]]).astype(jnp.dtype(name)).T for name in names.split()
    }
    tensors |= {
        "wide": np.int64([2**40 + 1]),
        "scalar": np.float32(3),
        "empty": np.zeros((0, 3), "f2"),
    }
    checkpoint.save(file, tensors | {"big-endian": np.array([1, 2], ">i4")})
    loaded = checkpoint.load(file)
    assert loaded.pop("big-endian").tolist() == [1, 2]
    assert {name: each.dtype for name, each in loaded.items()} == {
        name: each.dtype for name, each in tensors.items()
    }
    assert_same_bytes(loaded, tensors)
    assert isinstance(loaded["bfloat16"], jax.Array)


def test_six_bit_tensors_come_back_as_their_bytes(file):
    header = json.dumps({"a": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    file.write_bytes(struct.pack("<Q", len(header)) + header + b"\1\2\3")
    assert checkpoint.load(file)["a"].tolist() == [1, 2, 3]


def test_select_reads_only_what_is_wanted(file):
    save_file({"w_blocks": BLOCKS, "w_scales": SCALES, "large": np.zeros(2**24, np.uint8)}, file)
    tensors, peak = with_peak_memory(lambda: checkpoint.load(file, lambda name: name == "w"))
    assert list(tensors) == ["w"]
    assert peak < 2**22


@pytest.mark.parametrize("length", [0, 5, 20, -1])
def test_a_cut_file(length, folder):
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        checkpoint.load(folder)


def test_duplicate_names(folder, file):
    save_file({"w_scales": SCALES, "bias": W[1]}, folder / "model-00002-of-00002.safetensors")
    with pytest.raises(
        ValueError, match=r"duplicate name 'bias': in .*00001-of.* and in .*00002-of"
    ):
        checkpoint.load(folder)
    for other in {"w": W}, {"w.blocks": BLOCKS, "w.scales": SCALES}:
        save_file({"w_blocks": BLOCKS, "w_scales": SCALES, **other}, file)
        with pytest.raises(ValueError, match=r"model\.safetensors: duplicate name 'w'"):
            checkpoint.load(file)


def test_a_duplicate_name_in_one_header(file):
    entry = '"w": {"dtype": "%s", "shape": [1], "data_offsets": [0, 4]}'
    header = f"{{{entry % 'F32'}, {entry % 'I32'}}}".encode()
    file.write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    with pytest.raises(ValueError, match=r"model\.safetensors: duplicate name 'w'"):
        checkpoint.load(file)


def overwrite(file, tensors):
    file.write_bytes(safetensors.numpy.save(tensors))


@pytest.mark.parametrize("write", [checkpoint.save, overwrite])
def test_a_file_that_changes_during_a_load(write, file):
    def select(_):
        write(file, {"v": W[::-1].copy()})
        return True

    checkpoint.save(file, {"w": W})
    with pytest.raises(OSError, match=r"model\.safetensors was changed while it was being read"):
        checkpoint.load(file, select)


def test_loads_beside_two_writers_never_mix_versions(file):
    def write(step):
        names = "abcdef"[: 4 + step % 3]
        checkpoint.save(file, {name: np.full(2**14, step, np.int32) for name in names})

    write(0)
    with ThreadPoolExecutor(2) as pool:
        writes = [pool.submit(write, step) for step in range(120)]
        for _ in range(120):
            with contextlib.suppress(OSError):
                tensors = checkpoint.load(file)
                [step] = np.unique(list(tensors.values()))
                assert len(tensors) == 4 + step % 3
    assert not any(each.exception() for each in writes)


def test_what_load_returns_is_a_pytree(file):
    checkpoint.save(file, {"w": fp4(), "bias": W[0]}, metadata={"step": "7"})
    loaded = checkpoint.load(file)
    exported = jax.export.export(jax.jit(lambda tensors: tensors))(loaded)
    same = jax.export.deserialize(exported.serialize()).call(loaded)
    assert same.metadata == {"format": "pt", "step": "7"}
    assert_same_bytes(same, [W[0], PACKED, SCALES])


@pytest.mark.parametrize(
    ("entry", "message"), [('{"version": 99}', "version 99; upgrade"), ("[", "is damaged")]
)
def test_our_entry_in_the_metadata_is_checked(entry, message, file):
    save_file({"w": W}, file, {"jax_mxquant": entry})
    with pytest.raises(ValueError, match=message):
        checkpoint.load(file)
