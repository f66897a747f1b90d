import json

import pytest
from safetensors.numpy import save_file

from checkpoint.samples import (
    BLOCKS,
    INDEX,
    SCALES,
    W,
)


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
