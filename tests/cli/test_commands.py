"""The commands `report` and `convert`."""

import json

import numpy as np
import oracle
import pytest
from checkpoint.models import LINEAR, TENSORS, write_model
from checkpoint.samples import FP8, FP8_LAYER, W
from safetensors.numpy import save_file

import jax_mxquant as mx
from jax_mxquant import checkpoint


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


def report(run, *arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run("report", *arguments, "--json").out, parse_constant=refuse)


def sqnr(pairs):
    x, restored = (oracle.float64(np.concatenate(each)) for each in zip(*pairs, strict=True))
    return 10 * np.log10(np.sum(x**2) / np.sum((x - restored) ** 2))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4"])
def test_the_report_foretells_what_convert_writes(format, run, model, tmp_path):
    figures = report(run, model, "--format", format)["formats"][format]
    run("convert", model, tmp_path / "target", "--format", format)
    loaded = checkpoint.load(tmp_path / "target")
    pairs = {name: (TENSORS[name], np.asarray(mx.dequantize(loaded[name]))) for name in LINEAR}
    expected = sorted((sqnr([pair]), name) for name, pair in pairs.items())
    assert [each["name"] for each in figures["tensors"]] == [name for _, name in expected]
    assert [each["sqnr_db"] for each in figures["tensors"]] == pytest.approx(
        [db for db, _ in expected]
    )
    assert figures["sqnr_db"] == pytest.approx(sqnr(pairs.values()))
    index = json.loads((tmp_path / "target" / "model.safetensors.index.json").read_bytes())
    assert figures["bytes"] == index["metadata"]["total_size"]
    assert (figures["left"]["lm_head.weight"], figures["refusal"]) == ("heads", None)
    printed = run("report", model).out
    assert f"Worst in {format}:\n  {expected[0][0]:.2f} dB  {expected[0][1]}\n" in printed


def test_a_report_on_a_bare_file(run, tmp_path):
    tensors = {"w": W, "huge": W * 2**100, "zeros": W * 0, "mask": np.full_like(W, np.nan)}
    file = tmp_path / "model.safetensors"
    save_file(tensors | FP8_LAYER | {"b.weight": FP8, "b.weight_scale": W}, file)
    result = report(run, file, "--format", "mxfp4")
    figures = result["formats"]["mxfp4"]
    db = pytest.approx(sqnr([(W, oracle.fake_quantize(W, "e2m1", scale_rule="even"))]))
    by_name = {each["name"]: each["sqnr_db"] for each in figures["tensors"]}
    assert by_name == {"w": db, "huge": db, "zeros": None}
    assert figures["not_finite"] == ["mask"]
    assert "must be a Hugging Face model folder" in figures["refusal"]
    assert result["already_quantized"] == [
        {"name": "a.weight", "format": "e4m3fn", "mx": True, "bytes": 264},
        {"name": "b.weight", "format": "float8_e4m3fn", "mx": False, "bytes": 256},
    ]
    assert "Already quantized:\n  e4m3fn:\n    a.weight\n" in run("report", file).out


def test_a_report_knows_that_nan_is_refused(run, tmp_path):
    model = write_model(tmp_path / "model", TENSORS | {LINEAR[0]: TENSORS[LINEAR[0]] * np.nan})
    assert "holds NaN" in report(run, model, "--format", "mxfp8")["formats"]["mxfp8"]["refusal"]


def test_patterns_match_whole_parts_of_names(run, model, tmp_path):
    run("convert", model, tmp_path / "a", "--skip", "layers.1", "*down*", "--skip", "[qk]_proj")
    tensors = checkpoint.inspect(tmp_path / "a")
    assert [name for name in LINEAR if isinstance(tensors[name], mx.MXArray)] == LINEAR[9:13]
    with pytest.raises(SystemExit, match=r"--skip must match .* got 'dwon_proj'"):
        run("convert", model, tmp_path / "b", "--skip", "dwon_proj")


def test_only_select_vouches_for_unknown_layers(run, model, tmp_path):
    write_model(model, model_type="new")
    with pytest.raises(SystemExit, match="--select PATTERN"):
        run("convert", model, tmp_path / "a", "--skip", "table")
    assert "a: 14 matrices" in run("convert", model, tmp_path / "a", "--select", "*_proj").out


def test_names_are_printed_as_text(run, tmp_path):
    code = "\x1b]0;title\x07\x9b2J\u202e"
    tensors = {f"{code}.0.up_proj.weight": W, f"{code}.embed.weight": W}
    model = write_model(tmp_path / f"model{code}", tensors)
    for arguments in ["report", model], [model], ["convert", model, tmp_path / code]:
        printed = "".join(run(*arguments))
        assert r"\x1b]0;title\x07\x9b2J\u202e" in printed
        assert printed.replace("\n", "").replace("\r", "").isprintable()
    with pytest.raises(SystemExit) as exit:
        run("report", model / "missing")
    assert str(exit.value).isprintable()


def test_a_checkpoint_that_is_named_like_a_command(run, tmp_path, monkeypatch):
    write_model(tmp_path / "report", {"w": W})
    monkeypatch.chdir(tmp_path)
    assert "1 weight matrices in 32x32 tiles" in run("report").out
