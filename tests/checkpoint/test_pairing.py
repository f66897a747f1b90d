"""Which tensors load as MX arrays."""

import jax
import numpy as np
import oracle
import pytest
import safetensors
from safetensors.numpy import load_file, save_file
from support import assert_same_bytes

import jax_mxquant as mx
from checkpoint.samples import (
    BLOCKS,
    FP8,
    FP8_LAYER,
    FP8_SCALES,
    ONE,
    PACKED,
    SCALES,
    W,
    fp4,
)
from jax_mxquant import checkpoint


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
