"""What `convert` writes, and what it refuses. How transformers loads that is tested apart."""

import errno
import json
import os
import re

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from safetensors.numpy import save_file
from support import assert_same_bytes, normal, python, with_peak_memory

import jax_mxquant as mx
from checkpoint.models import LEFT, LINEAR, TENSORS, write_model
from checkpoint.writers import contents
from jax_mxquant import checkpoint
from jax_mxquant.checkpoint import _streaming

Q, K, V, O = LINEAR[:4]  # noqa: E741


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source")


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def quantized(folder):
    tensors = checkpoint.inspect(folder)
    return {name for name in tensors if isinstance(tensors[name], mx.MXArray)}


def read_config(folder):
    return json.loads((folder / "config.json").read_bytes())


@pytest.mark.parametrize(
    ("format", "options", "expected"),
    [
        ("mxfp4", {}, ("e2m1", "even")),
        ("mxfp8", {}, ("e4m3fn", "rceil")),
        ("mxfp4", {"scale_rule": "floor"}, ("e2m1", "floor")),
    ],
)
def test_linear_layers_get_the_bytes_of_quantize(format, options, expected, source, target):
    before = files(source)
    checkpoint.convert(str(source), str(target), format, **options)
    rounded = {n: oracle.quantize(TENSORS[n], expected[0], scale_rule=expected[1]) for n in LINEAR}
    assert_same_bytes(dict(checkpoint.load(target)), LEFT | rounded)
    assert files(source) == before
    assert sorted(os.listdir(target.parent)) == ["source", "target"]


def test_fused_layers_share_a_tensor_scale_across_shards(source, target):
    (source / "model.safetensors").unlink()
    shards = {K: TENSORS[K]}, {name: each for name, each in TENSORS.items() if name != K}
    for number, tensors in enumerate(shards, 1):
        save_file(tensors, source / f"model-{number}-of-2.safetensors")
    checkpoint.convert(source, target, "nvfp4")
    loaded = checkpoint.load(target)
    for group in [Q, K, V], [O], LINEAR[4:6], LINEAR[7:10]:
        leaves = oracle.quantize(np.concatenate([TENSORS[name] for name in group]), "nvfp4")
        rows = zip(*(np.split(leaf, len(group)) for leaf in leaves), strict=True)
        assert_same_bytes([loaded[name] for name in group], list(rows))


def test_it_says_what_it_left_and_why(source, target, capsys):
    checkpoint.convert(source, target, select=lambda name: "down" not in name)
    printed = capsys.readouterr().out
    for reason, name in {
        "embeddings": "model.embed_tokens.weight",
        "heads": "lm_head.weight",
        "routers": "model.layers.1.mlp.gate.weight",
        "rows that do not divide into blocks of 32": "model.layers.1.odd_proj.weight",
        "not known to be linear layers": "model.layers.1.table.weight",
        "not selected": "model.layers.*.mlp.down_proj.weight (2)",
    }.items():
        assert f"  {reason}:\n    {name}\n" in printed
    assert quantized(target) == {name for name in LINEAR if "down" not in name}


def test_the_rest_of_the_folder(source, target, tmp_path):
    write_model(source, dtype="float32", text_config={"torch_dtype": "float16"}, name="é")
    for name in "1_Pooling/config.json", "onnx/model.onnx", ".git/HEAD", "pytorch_model.bin":
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    save_file({"layers.0.wq.weight": TENSORS[Q]}, source / "consolidated.safetensors")
    (source / "tokenizer.json").rename(tmp_path / "blob")
    (source / "tokenizer.json").symlink_to("../blob")
    checkpoint.convert(source, target / "inner")
    copied = ["1_Pooling/config.json", "tokenizer.json"]
    written = ["config.json", "model.safetensors", "model.safetensors.index.json"]
    assert files(target / "inner").keys() == {*copied, *written}
    assert all(files(target / "inner")[name] == files(source)[name] for name in copied)
    assert not (target / "inner" / "tokenizer.json").is_symlink()
    config = read_config(target / "inner")
    assert (config["name"], config["dtype"]) == ("é", "bfloat16")
    assert config["text_config"] == {"torch_dtype": "bfloat16"}


def test_memory_follows_a_shard(tmp_path, target, monkeypatch):
    x = normal((256, 1024))
    source = write_model(tmp_path / "source", {f"layers.{n}.up_proj.weight": x for n in range(64)})
    checkpoint.convert(source, tmp_path / "compiled")
    monkeypatch.setattr(_streaming, "_SHARD_BYTES", 2**20)
    _, peak = with_peak_memory(lambda: checkpoint.convert(source, target))
    assert peak < 8 * x.nbytes
    index = json.loads((target / "model.safetensors.index.json").read_bytes())
    shards = sorted(target.glob("*.safetensors"))
    assert [each.name for each in shards] == [
        f"model-{n:05}-of-00010.safetensors" for n in range(1, 11)
    ]
    assert index["weight_map"] == {name: each.name for each in shards for name in contents(each)[1]}
    assert index["metadata"]["total_size"] == 64 * x.size * 17 // 32
    assert len(quantized(target)) == 64


def test_ready_made_weights(source, target):
    ready = mx.quantize(TENSORS[O], "nvfp4")
    checkpoint.convert(source, target, "nvfp4", weights={K: ready})
    assert_same_bytes(checkpoint.load(target)[K], oracle.quantize(TENSORS[O], "nvfp4"))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {"format": "e5m2"}, ValueError, "format must be one of 'mxfp4', .* got 'e5m2'"),
        (lambda: {"format": "nvfp4", "scale_rule": "even"}, ValueError, "scale_rule must be None"),
        (lambda: {"select": [Q]}, TypeError, "select must be None or a function"),
        (lambda: {"select": lambda _: False}, ValueError, "no linear layer .* not selected"),
        (lambda: {"weights": {Q: TENSORS[Q]}}, TypeError, "map names to MXArrays; got ndarray"),
        (lambda: {"weights": {"w": mx.quantize(TENSORS[Q], "e2m1")}}, ValueError, "no such"),
        (
            lambda: {"weights": {"lm_head.weight": mx.quantize(TENSORS[Q], "e2m1")}},
            ValueError,
            "heads",
        ),
        (
            lambda: {"weights": {Q: mx.quantize(TENSORS[Q], "e2m1").mT}},
            ValueError,
            r"shape \(8, 64\)",
        ),
        (lambda: {"weights": {Q: mx.quantize(TENSORS[Q], "e4m3fn")}}, ValueError, "must be e2m1"),
    ],
)
def test_bad_arguments(make, error, message, source, target):
    with pytest.raises(error, match=message):
        checkpoint.convert(source, target, **make())
    assert os.listdir(target.parent) == ["source"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "Conv1D"),
        ({"model_type": "vit"}, "would not load its layers rightly"),
        ({"model_type": "llava", "text_config": {"model_type": "gpt2"}}, "Conv1D"),
        ({"model_type": "t5"}, "only in the format 'mxfp8'"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
    ],
)
def test_models_that_no_selection_makes_right(config, message, source, target):
    with pytest.raises(ValueError, match=message):
        checkpoint.convert(write_model(source, **config), target, select=lambda _: True)


@pytest.mark.parametrize("config", [{"model_type": "new"}, {"text_config": {"model_type": "new"}}])
def test_an_unknown_model_needs_a_selection(config, source, target):
    write_model(source, **config)
    with pytest.raises(ValueError, match=r"cannot tell which .* `select`, or with --select"):
        checkpoint.convert(source, target)
    checkpoint.convert(source, target, select=lambda name: "table" in name or "embed" in name)
    assert quantized(target) == {"model.layers.1.table.weight"}


def test_the_config_names_exactly_the_converted_layers(source, target):
    tower = Q.replace("model.", "vision_tower.encoder.")
    write_model(source, TENSORS | {tower: TENSORS[Q]})
    checkpoint.convert(source, target, select=lambda name: name != K)
    config = read_config(target)["quantization_config"]

    def matches(entries, layer):
        return any(
            re.match(each[3:], layer) if each[:3] == "re:" else each == layer for each in entries
        )

    for name in [*TENSORS, tower, "classifier.weight"]:
        layer = name.removesuffix(".weight")
        for spelled in layer, f"wrapper.{layer}", layer.removeprefix("model."):
            is_target = matches(config["config_groups"]["group_0"]["targets"], spelled)
            is_compressed = is_target and not matches(config["ignore"], spelled)
            assert is_compressed == (name in LINEAR and name != K), spelled


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_weight_that_is_not_finite(format, source, target):
    write_model(source, TENSORS | {V: np.full((8, 64), np.inf, jnp.bfloat16)})
    with pytest.raises(ValueError, match=f"{V}' holds NaN or infinity"):
        checkpoint.convert(source, target, format)
    assert os.listdir(target.parent) == ["source"]


def test_it_overwrites_nothing(source, target):
    before = files(source)
    for inside in source, source / "mxfp4":
        with pytest.raises(ValueError, match="target must lie outside the source"):
            checkpoint.convert(source, inside)
    target.mkdir()
    checkpoint.convert(source, target)
    written = files(target)
    for taken in target, target / "config.json":
        with pytest.raises(FileExistsError, match="is never overwritten"):
            checkpoint.convert(source, taken, "mxfp8")
    assert (files(source), files(target)) == (before, written)


def test_a_target_that_is_filled_meanwhile_is_kept(source, target, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: write_model(target))
    with pytest.raises(OSError, match="target"):
        checkpoint.convert(source, target)
    assert files(target) == files(source)


def test_a_full_disk_leaves_nothing(source, target, monkeypatch):
    def disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"target could not be written: No space left on device$"):
        checkpoint.convert(source, target)
    assert os.listdir(target.parent) == ["source"]


def test_a_kill_leaves_no_model_and_the_next_run_clears_up(source, target):
    program = """
import os, sys
from jax_mxquant import checkpoint
os.fsync = lambda _: os._exit(9)
checkpoint.convert(*sys.argv[1:])
"""
    assert python("-c", program, source, target).returncode == 9
    [draft] = set(target.parent.iterdir()) - {source}
    assert draft.suffix == ".partial"
    assert not [name for name in files(draft) if name.endswith(("config.json", ".safetensors"))]
    checkpoint.convert(source, target)
    assert sorted(os.listdir(target.parent)) == ["source", "target"]


def test_a_config_that_names_its_weights(source, target):
    (source / "model.safetensors").rename(source / "ema.safetensors")
    write_model(source, {Q: TENSORS[K]}, transformers_weights="ema.safetensors")
    checkpoint.convert(source, target)
    assert quantized(target) == set(LINEAR)
    assert "transformers_weights" not in read_config(target)
    assert "ema.safetensors" not in files(target)


def test_a_ready_made_weight_with_nan_is_refused(source, target):
    with pytest.raises(ValueError, match="must be finite"):
        checkpoint.convert(source, target, weights={Q: mx.quantize(TENSORS[Q] * np.nan, "mxfp4")})


def test_a_broken_link_is_named(source, target):
    (source / "README.md").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"a link to nothing, .*README\.md"):
        checkpoint.convert(source, target)
