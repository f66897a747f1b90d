"""Each tool's way of storing a weight: read, written back, and not guessed at."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import assert_same_bytes

import jax_mxquant as mx
from checkpoint import writers
from checkpoint.writers import FP4, FP6, MATRIX, SAMPLES, SWIZZLED, assert_values, contents
from jax_mxquant import checkpoint


@pytest.fixture
def elsewhere(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    return tmp_path / "elsewhere" / "model.safetensors"


@pytest.mark.parametrize("writer", SAMPLES)
def test_it_is_read_and_written_back(writer, tmp_path, file, elsewhere):
    sample = SAMPLES[writer]
    loaded = checkpoint.load(sample.write(tmp_path))
    assert set(loaded) <= {"l.weight", "l.comfy_quant"}
    assert_values(loaded["l.weight"], sample.values)
    checkpoint.save(elsewhere, jax.tree.map(np.asarray, loaded))
    assert contents(elsewhere)[1] == contents(file)[1]
    # Only FP6 needs a note in place of its config.
    assert (contents(elsewhere)[0] == sample.metadata) == (not writer.startswith("Quark"))
    again = checkpoint.load(elsewhere)
    assert again.metadata == (sample.metadata or {})
    assert_values(again["l.weight"], sample.values)


@pytest.mark.parametrize("writer", SAMPLES)
def test_inspect_gives_the_types_of_load(writer, tmp_path):
    folder = SAMPLES[writer].write(tmp_path)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), checkpoint.load(folder))
    assert jax.tree.flatten(checkpoint.inspect(folder)) == jax.tree.flatten(types)


@pytest.mark.parametrize("writer", [name for name in SAMPLES if "tiles" not in name])
def test_each_device_gets_its_part(writer, tmp_path):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"))

    def sharding(name, shape):
        spec = jax.P(*[None] * (len(shape) - 2), "rows", "columns")
        return jax.NamedSharding(mesh, spec) if name == "l.weight" else None

    sample = SAMPLES[writer]
    q = checkpoint.load(sample.write(tmp_path), sharding=sharding)["l.weight"]
    assert q.data.sharding == q.scale.sharding == sharding("l.weight", q.shape)
    assert_values(q, sample.values)


def _with(sample, **tensors):
    return sample._replace(tensors=sample.tensors | tensors)


NOT_UNDERSTOOD = {
    "FP6 with no config": FP6,
    "integers, says Quark": FP4._replace(config=writers.quark("int4")),
    "an unknown method": FP4._replace(config={"quantization_config": {"quant_method": "new"}}),
    "a malformed config": FP4._replace(config={"quantization_config": ["quark"]}),
    "another mode of MLX": SAMPLES["MLX NVFP4"]._replace(
        config={"quantization": {"mode": "nvfp4", "l": {"mode": "affine"}}}
    ),
    "other tiles": SAMPLES["DeepSeek tiles of 128"]._replace(
        config={"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}
    ),
    "a dual scale": _with(FP4, weight_dual_scale=np.ones((136, 1, 1), np.float32)),
    "float scales": _with(SAMPLES["MiniMax"], weight_scale_inv=np.ones((136, 6), np.float32)),
    "two tensor scales": _with(SAMPLES["ModelOpt NVFP4"], weight_scale_2=np.ones(2, np.float32)),
    "smoothed inputs": _with(SAMPLES["ModelOpt NVFP4"], pre_quant_scale=MATRIX[0]),
    "scales of another shape": _with(FP4, weight_scale=np.ones((136, 1), np.uint8)),
    "a new format of ComfyUI": writers.comfy(SWIZZLED, format="mxfp8_v2"),
    "a new option of ComfyUI": writers.comfy(SWIZZLED, format="mxfp8", rotated=True),
    "a new option of torchao": writers.torchao(SWIZZLED, is_swizzled_scales=True, rotated=True),
    "torchao with no metadata": SAMPLES["torchao blocks of 16"]._replace(metadata=None),
}


@pytest.mark.parametrize("case", NOT_UNDERSTOOD)
def test_what_is_not_understood_stays_as_it_is(case, tmp_path, file, elsewhere):
    sample = NOT_UNDERSTOOD[case]
    checkpoint.save(elsewhere, checkpoint.load(sample.write(tmp_path)))
    assert contents(elsewhere)[1] == contents(file)[1]
    for loaded in map(checkpoint.load, (file, elsewhere)):
        assert_same_bytes(dict(loaded), {f"l.{name}": x for name, x in sample.tensors.items()})


def test_scales_that_belong_to_no_array_cannot_join_one(tmp_path, file):
    loaded = checkpoint.load(SAMPLES["MiniMax"].write(tmp_path))
    with pytest.raises(ValueError, match=r"'l\.weight' would not load back"):
        checkpoint.save(file, loaded | {"l.weight_scale": FP4.tensors["weight_scale"]})


@pytest.mark.parametrize(("kind", "is_read"), [("W4A8_MXFP4", True), ("W4A8_AWQ", False)])
@pytest.mark.parametrize("name", ["quant_model_description.json", "hf_quant_config.json"])
def test_the_configs_of_msmodelslim_and_modelopt(name, kind, is_read, tmp_path, file):
    config = {"quantization": {"quant_algo": kind}} if "hf" in name else {"l.weight": kind}
    (FP4.write(tmp_path) / name).write_text(json.dumps(config), "utf-8-sig")
    assert isinstance(checkpoint.load(file)["l.weight"], mx.MXArray) == is_read


def test_a_broken_config_matters_only_where_it_is_needed(tmp_path, file):
    (FP4.write(tmp_path) / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not a valid config"):
        checkpoint.load(tmp_path)
    sample = SAMPLES["MiniMax"]
    assert_values(checkpoint.load(sample.write(tmp_path))["l.weight"], sample.values)


def test_a_file_keeps_its_meaning_beside_another_config(tmp_path, elsewhere):
    (elsewhere.parent / "config.json").write_text(json.dumps(writers.quark("fp6_e2m3")))
    for sample in SAMPLES["Quark E3M2"], SAMPLES["ModelOpt MXFP4"]:
        checkpoint.save(elsewhere, checkpoint.load(sample.write(tmp_path)))
        assert_values(checkpoint.load(elsewhere)["l.weight"], sample.values)


@pytest.mark.parametrize("writer", ["ComfyUI MXFP8", "torchao swizzled"])
def test_scales_are_never_saved_swizzled_without_their_mark(writer, tmp_path, elsewhere):
    loaded = checkpoint.load(SAMPLES[writer].write(tmp_path), lambda name: name == "l.weight")
    checkpoint.save(elsewhere, loaded, metadata={})
    scales = oracle.quantize(MATRIX, "e4m3fn")[1]
    assert contents(elsewhere)[1]["l.weight_scale"]["data"] == scales.tobytes()


@pytest.mark.parametrize("writer", ["ComfyUI with no padding", "ComfyUI NVFP4", "torchao swizzled"])
def test_a_mark_that_is_left_over_does_not_mislead(writer, tmp_path, elsewhere):
    checkpoint.save(
        elsewhere, checkpoint.load(SAMPLES[writer].write(tmp_path)), "compressed-tensors"
    )
    assert_values(checkpoint.load(elsewhere)["l.weight"], SAMPLES[writer].values)


@pytest.mark.parametrize("writer", ["MLX NVFP4", "compressed-tensors NVFP4", "ComfyUI NVFP4"])
def test_a_weight_that_was_replaced_after_loading(writer, tmp_path, file):
    loaded, x = checkpoint.load(SAMPLES[writer].write(tmp_path)), MATRIX[:8, :32]
    checkpoint.save(file, loaded | {"l.weight": mx.quantize(x, "nvfp4")})
    assert_values(checkpoint.load(file)["l.weight"], oracle.fake_quantize(x, "nvfp4"))


def test_new_tensor_scales_come_back_exactly(file):
    scales = np.random.default_rng(0).uniform(1e-5, 1, 40).astype(np.float32)
    assert (1 / (1 / scales) != scales).any()
    data, scale = np.zeros((40, 1, 8), np.uint8), np.zeros((40, 1, 1), np.uint8)
    q = mx.MXArray(data, scale, "nvfp4", tensor_scale=scales)
    checkpoint.save(file, {"l.weight": q})
    before = contents(file)
    assert before[1]["l.weight_global_scale"]["data"] == (1 / scales).tobytes()
    assert_same_bytes(checkpoint.load(file)["l.weight"], q)
    checkpoint.save(file, checkpoint.load(file))
    assert contents(file) == before


def test_rows_with_tensor_scales_of_their_own_are_refused(file):
    data, scale = np.zeros((2, 8), np.uint8), np.zeros((2, 1), np.uint8)
    q = mx.MXArray(data, scale, "nvfp4", tensor_scale=jnp.float32([1, 2]))
    with pytest.raises(ValueError, match=r"'l\.weight': a file holds one tensor scale for each"):
        checkpoint.save(file, {"l.weight": q})


def test_divisors_pass_through_jit_and_export(tmp_path, file, elsewhere):
    loaded = checkpoint.load(SAMPLES["compressed-tensors NVFP4"].write(tmp_path))
    exported = jax.export.export(jax.jit(lambda tensors: tensors))(loaded)
    checkpoint.save(elsewhere, jax.export.deserialize(exported.serialize()).call(loaded))
    assert contents(elsewhere) == contents(file)
