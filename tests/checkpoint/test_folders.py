"""Which files make up a checkpoint."""

import json

import pytest
from safetensors.numpy import save_file

from checkpoint.samples import (
    INDEX,
    ONE,
    W,
    assert_loads,
)
from jax_mxquant import checkpoint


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


def test_a_newer_file_is_not_hidden_by_an_index(folder):
    checkpoint.save(folder / "model.safetensors", {"w": W})
    with pytest.raises(ValueError, match=rf"both {INDEX} and model\.safetensors; pass the one"):
        checkpoint.load(folder)


def test_an_empty_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no \.safetensors file"):
        checkpoint.load(tmp_path)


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
