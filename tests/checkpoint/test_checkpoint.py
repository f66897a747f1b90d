import contextlib
import errno
import json
import os
import pickle
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import safetensors
from safetensors.numpy import load_file, save_file
from support import as_bytes, assert_same_bytes, normal, python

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


FP8_LAYER = {"a.weight": FP8, "a.weight_scale": FP8_SCALES}
ONE = np.ones(1, np.float32)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
@pytest.mark.parametrize(
    "stored",
    [
        *(
            FP8_LAYER | {name: ONE}
            for name in (
                "a.weight_dual_scale",
                "a.weight.absmax",
                "a.weight_transform.weight",
                "a.comfy_quant",
                "a.pre_quant_scale",
                "a.never_heard_of",
            )
        ),
        {"weight": FP8, "weight_scale": FP8_SCALES, "marker": ONE},
        {"w_blocks": BLOCKS, "w_scales": SCALES, "w_second_scale": ONE},
        {"w_blocks": BLOCKS, "w_scales": SCALES, "w_swizzled": ONE},
        {"w.blocks": BLOCKS, "w.scales": SCALES, "w.never_heard_of": ONE},
    ],
)
def test_an_unknown_neighbour_leaves_the_tensors_as_they_are(stored, metadata, file):
    save_file(stored, file, metadata)
    assert_same_bytes(dict(checkpoint.load(file)), stored)


@pytest.mark.parametrize(
    "metadata",
    [
        {"_quantization_metadata": '{"layers": {"model.a": {}}}'},
        {"a.weight": "anything"},
        {"layouts": '{"a": "tiled"}'},
        {"scales": "Swizzled"},
    ],
)
def test_metadata_about_a_weight_leaves_its_tensors_as_they_are(metadata, file):
    save_file(FP8_LAYER, file, metadata)
    tensors = checkpoint.load(file)
    assert_same_bytes(dict(tensors), FP8_LAYER)
    with pytest.raises(ValueError, match="would not load back"):
        checkpoint.save(file, tensors, metadata={})


def test_known_neighbours_and_other_layers_do_not_matter(file):
    others = ["a.bias", "a.input_scale", "a.lora_A.weight", "ab.marker", "b.weight_dual_scale"]
    save_file(FP8_LAYER | dict.fromkeys(others, ONE), file, {"about": 'a "b" model'})
    assert_same_bytes(checkpoint.load(file)["a.weight"], [FP8, FP8_SCALES])


def test_a_neighbour_in_another_shard_counts(tmp_path):
    first, second = (tmp_path / f"model-{number}-of-2.safetensors" for number in (1, 2))
    save_file(FP8_LAYER, first)
    assert list(checkpoint.load(first)) == ["a.weight"]
    save_file({"a.weight_dual_scale": ONE}, second)
    checkpoint.save(first, checkpoint.load(first))
    assert_same_bytes(dict(checkpoint.load(first)), FP8_LAYER)


def test_our_own_arrays_come_back_beside_any_name(file):
    tensors = {"a.weight": fp4(), "a.weight_scale_2": ONE, "w": fp4(), "w_momentum": ONE}
    checkpoint.save(file, tensors, metadata={"w": "a note"})
    assert jax.tree.structure(dict(checkpoint.load(file))) == jax.tree.structure(tensors)
    # Another tool keeps our metadata, and adds a scale.
    stored, metadata = load_file(file), safetensors.safe_open(file, "np").metadata()
    save_file(stored | {"w_dual_scale": ONE}, file, metadata)
    assert "w" not in checkpoint.load(file)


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


def write_raw(file, tensors, metadata):
    """Writes zeros, for each name's (dtype, shape, bytes)."""
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, (dtype, shape, size) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + np.random.default_rng(0).bytes(end))


def contents(file):
    tensors = dict(safetensors.deserialize(file.read_bytes()))
    return safetensors.safe_open(file, "np").metadata(), tensors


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


def test_what_load_returns_is_a_pytree(file):
    checkpoint.save(file, {"w": fp4(), "bias": W[0]}, metadata={"step": "7"})
    loaded = checkpoint.load(file)
    exported = jax.export.export(jax.jit(lambda tensors: tensors))(loaded)
    same = jax.export.deserialize(exported.serialize()).call(loaded)
    assert same.metadata == {"format": "pt", "step": "7"}
    assert_same_bytes(same, [W[0], PACKED, SCALES])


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


@pytest.mark.parametrize(
    ("entry", "message"), [('{"version": 99}', "version 99; upgrade"), ("[", "is damaged")]
)
def test_our_entry_in_the_metadata_is_checked(entry, message, file):
    save_file({"w": W}, file, {"jax_mxquant": entry})
    with pytest.raises(ValueError, match=message):
        checkpoint.load(file)


def test_metadata_is_text(file):
    with pytest.raises(TypeError, match="metadata must map strings to strings; got 'step': 7"):
        checkpoint.save(file, {"w": W}, metadata={"step": 7})


def write_shards(folder, pattern, numbers):
    for number in numbers:
        save_file({f"t{number}": ONE}, folder / pattern.format(number))


@pytest.mark.parametrize("numbers", [[1, 2, 3], [0, 1, 2, 3]])
@pytest.mark.parametrize(
    "pattern", ["model-{:05}-of-00003.safetensors", "m-{}-of-3.safetensors", "{}_OF_3.SafeTensors"]
)
def test_each_numbering_notices_a_missing_shard(pattern, numbers, tmp_path):
    write_shards(tmp_path, pattern, numbers)
    assert len(checkpoint.load(tmp_path)) == len(numbers)
    for number in (1, 2, 3):
        (tmp_path / pattern.format(number)).unlink()
        with pytest.raises(FileNotFoundError, match=f"{pattern.format(number)} .* missing"):
            checkpoint.load(tmp_path)
        write_shards(tmp_path, pattern, [number])


def test_an_ambiguous_numbering_says_how_to_load(tmp_path):
    write_shards(tmp_path, "model-{}-of-2.safetensors", [0, 1])
    with pytest.raises(FileNotFoundError, match=r"may be missing.* pass a list of the files"):
        checkpoint.load(tmp_path)
    assert sorted(checkpoint.load(list(tmp_path.iterdir()))) == ["t0", "t1"]


def test_extensions_in_any_letter_case(folder):
    (folder / INDEX).rename(folder / INDEX.upper())
    save_file({"stray": ONE}, folder / "B.SAFETENSORS")
    assert_loads(folder)
    (folder / INDEX.upper()).unlink()
    assert sorted(checkpoint.load(folder)) == ["bias", "stray", "w"]
