import json
import os
import struct
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import safetensors
from safetensors.numpy import save_file
from support import as_bytes, assert_same_bytes, normal

import jax_mxquant as mx
from jax_mxquant import checkpoint

W = normal((4, 64))
PACKED, SCALES = oracle.quantize(W, "e2m1")
BLOCKS = PACKED.reshape(4, 2, 16)
FP8, FP8_SCALES = oracle.quantize(W, "e4m3fn")
FP8 = FP8.view(jnp.float8_e4m3fn)
INDEX = "model.safetensors.index.json"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    """Two shards and their index. The elements and the scales of "w" lie apart."""
    shards = {
        "model-00001-of-00002.safetensors": {"w_blocks": BLOCKS, "bias": W[0]},
        "model-00002-of-00002.safetensors": {"w_scales": SCALES},
    }
    folder = tmp_path / "model"
    folder.mkdir()
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    places = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def assert_loads(path):
    tensors = checkpoint.load(path)
    assert sorted(tensors) == ["bias", "w"]
    assert_same_bytes([tensors["bias"], tensors["w"]], [W[0], PACKED, SCALES])


@pytest.mark.parametrize(
    ("stored", "name", "format"),
    [
        ({"a.up_blocks": BLOCKS, "a.up_scales": SCALES}, "a.up", "e2m1"),
        ({"a.up.blocks": BLOCKS, "a.up.scales": SCALES}, "a.up", "e2m1"),
        ({"a.weight_packed": PACKED, "a.weight_scale": SCALES}, "a.weight", "e2m1"),
        ({"a.weight": FP8, "a.weight_scale": FP8_SCALES}, "a.weight", "e4m3fn"),
    ],
)
def test_each_spelling(stored, name, format, file):
    save_file(stored, file)
    tensors = checkpoint.load(str(file))
    assert list(tensors) == [name]
    assert_same_bytes(mx.dequantize(tensors[name]), oracle.fake_quantize(W, format))


@pytest.mark.parametrize(
    "stored",
    [
        {
            "a.weight_packed": PACKED,
            "a.weight_scale": FP8[:, :4].copy(),
            "a.weight_global_scale": W[0, :1],
        },
        {"a.weight_packed": PACKED, "a.weight_scale": SCALES, "a.weight_global_scale": W[0, :1]},
        {"a.weight_packed": PACKED, "a.weight_scale": SCALES, "a.weight_zero_point": SCALES},
        {"a.weight_packed": PACKED.view(np.int32), "a.weight_scale": SCALES},
        {"a.weight": FP8, "a.weight_scale": SCALES.astype(np.float32)},
        {"a.weight": W, "a.weight_scale": SCALES},
        {"a_blocks": BLOCKS, "a_scales": SCALES.astype(np.float16)},
        {"num_blocks": np.array(3, np.int32)},
    ],
)
def test_other_schemes_are_not_read_as_mx(stored, file):
    save_file(stored, file)
    assert_same_bytes(checkpoint.load(file), stored)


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


def test_folders_and_indexes(folder):
    assert_loads(folder)
    assert_loads(folder / INDEX)
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / INDEX).write_text(json.dumps(json.loads((folder / INDEX).read_bytes())), encoding)
        assert_loads(folder)
    (folder / INDEX).unlink()
    (folder / "._model-00001-of-00002.safetensors").write_bytes(b"Mac OS X")
    assert_loads(folder)


def test_a_hugging_face_cache_of_links(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert_loads(folder)
    assert_loads(folder / INDEX)


def test_select_reads_only_what_is_wanted(file):
    save_file({"w_blocks": BLOCKS, "w_scales": SCALES, "large": np.zeros(2**24, np.uint8)}, file)
    tracemalloc.start()
    tensors = checkpoint.load(file, select=lambda name: name == "w")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(tensors) == ["w"]
    assert peak < 2**22


@pytest.mark.parametrize("length", [0, 5, 20, -1])
def test_a_cut_file(length, folder):
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        checkpoint.load(folder)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard(has_index, folder):
    (folder / "model-00002-of-00002.safetensors").unlink()
    if not has_index:
        (folder / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.safetensors is missing"):
        checkpoint.load(folder)


@pytest.mark.parametrize("name", [INDEX, "model-00001-of-00002.safetensors"])
def test_a_git_lfs_pointer(name, folder):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer"):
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


@pytest.mark.parametrize(
    "stored",
    [
        {"w_blocks": BLOCKS, "w_scales": SCALES[:2]},
        {"w_blocks": PACKED.reshape(4, 4, 8), "w_scales": SCALES.repeat(2, 1)},
        {"weight_packed": PACKED, "weight_scale": SCALES.repeat(2, 1)},
        {"weight": FP8, "weight_scale": np.array(127, np.uint8)},
    ],
)
def test_scales_that_do_not_fit(stored, file):
    save_file(stored, file)
    with pytest.raises(ValueError, match=r"model\.safetensors: the scales of 'w.* do not fit"):
        checkpoint.load(file)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("{", "not a valid index"),
        ("[]", "needs a weight_map"),
        ('{"weight_map": {"a": 1}}', "needs a weight_map"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "duplicate name 'a'"),
        ('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}', "'a', which is missing"),
        ('{"weight_map": {"a": "../model.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"a": "FILE"}}', "outside its folder"),
    ],
)
def test_a_bad_index(index, message, folder, file):
    save_file({"a": W}, file)
    (folder / INDEX).write_text(index.replace("FILE", file.as_posix()))
    with pytest.raises(ValueError, match=f"{INDEX} .*{message}"):
        checkpoint.load(folder)


def test_a_duplicate_name_in_one_header(file):
    entry = '"w": {"dtype": "%s", "shape": [1], "data_offsets": [0, 4]}'
    header = f"{{{entry % 'F32'}, {entry % 'I32'}}}".encode()
    file.write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    with pytest.raises(ValueError, match=r"model\.safetensors: duplicate name 'w'"):
        checkpoint.load(file)


def test_a_newer_file_is_not_hidden_by_an_index(folder):
    checkpoint.save(folder / "model.safetensors", {"w": W})
    with pytest.raises(ValueError, match=rf"both {INDEX} and model\.safetensors; pass the one"):
        checkpoint.load(folder)


def test_an_empty_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no \.safetensors file"):
        checkpoint.load(tmp_path)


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


def fp4(x=W, **options):
    return mx.quantize(x, "e2m1", **options)


@pytest.mark.parametrize(
    ("layout", "make", "message"),
    [
        ("gpt-oss", lambda: {"w": mx.quantize(W, "e4m3fn")}, "'w': .* only e2m1; got"),
        ("gpt-oss", lambda: {"w": mx.quantize(W, "e1m2")}, "'w': .* only e2m1; got"),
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
    def disk_full(specs, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    file.write_bytes(b"old")
    monkeypatch.setattr(safetensors, "serialize_file", disk_full)
    with pytest.raises(OSError, match=r"model\.safetensors could not be written: No space"):
        checkpoint.save(file, {"w": W})
    assert [(each, each.read_bytes()) for each in file.parent.iterdir()] == [(file, b"old")]


def test_saving_over_the_loaded_file_keeps_data_and_permissions(file):
    checkpoint.save(file, {"w": fp4(), "bias": W[0]})
    (file.parent / "ordinary").touch()
    assert file.stat().st_mode == (file.parent / "ordinary").stat().st_mode
    os.chmod(file, 0o640)
    checkpoint.save(file, checkpoint.load(file))
    assert_loads(file)
    assert file.stat().st_mode & 0o777 == 0o640
