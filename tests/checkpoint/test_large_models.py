"""`inspect`, and loading onto several devices and processes."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from safetensors.numpy import save_file
from support import (
    MESHES,
    assert_same_bytes,
    in_two_processes,
    join_processes,
    make_mesh,
    with_peak_memory,
)

import jax_mxquant as mx
from checkpoint.writers import MATRIX, SAMPLES, assert_values
from jax_mxquant import checkpoint

LARGE = 4096, 2048


def write_large(file):
    rng = np.random.default_rng(0)
    tensors = {
        "l.weight_packed": rng.integers(256, size=LARGE, dtype=np.uint8),
        "l.weight_scale": rng.integers(255, size=(4096, 128), dtype=np.uint8),
        "table": rng.integers(256, size=LARGE, dtype=np.uint8),
    }
    save_file(tensors, file)
    return tensors


def test_inspect_reads_no_data(file):
    write_large(file)
    tensors, peak = with_peak_memory(lambda: checkpoint.inspect(file))
    assert peak < 2**18
    assert tensors["table"] == jax.ShapeDtypeStruct(LARGE, np.uint8)
    assert (tensors["l.weight"].format, tensors["l.weight"].shape) == ("e2m1", (4096, 4096))


@pytest.mark.parametrize("kind", MESHES)
def test_a_sharded_weight_is_ready_for_use(kind, tmp_path):
    sample, mesh = SAMPLES["ModelOpt NVFP4"], make_mesh(kind)
    sharding = jax.NamedSharding(mesh, jax.P("a", "b"))
    q = checkpoint.load(sample.write(tmp_path), sharding=lambda *_: sharding)["l.weight"]
    values = mx.dequantize(q, jnp.float32)
    assert values.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(values, sample.values)


@pytest.mark.parametrize("spec", [jax.P(), jax.P("a"), jax.P(None, ("b", "a")), jax.P("b", "a")])
def test_plain_tensors(spec, file):
    tensors = {"wide": MATRIX, "narrow": MATRIX.astype(jnp.float4_e2m1fn), "none": MATRIX[:0]}
    checkpoint.save(file, tensors | {"step": np.float32(3)})
    mesh = make_mesh("auto")
    loaded = checkpoint.load(
        file, sharding=lambda _, shape: jax.NamedSharding(mesh, spec if shape else jax.P())
    )
    assert loaded.pop("step") == 3
    assert_same_bytes(dict(loaded), tensors)
    assert {each.sharding.spec for each in loaded.values()} == {spec}


def test_tiles_are_split_whole_or_not_at_all(tmp_path):
    def load(sample, *spec):
        sharding = jax.NamedSharding(make_mesh("auto"), jax.P(*spec))
        return checkpoint.load(sample.write(tmp_path), sharding=lambda *_: sharding)["l.weight"]

    ragged = SAMPLES["DeepSeek tiles of 32"]
    assert_values(load(ragged), ragged.values)
    with pytest.raises(ValueError, match=r"cut a block of 'l\.weight': its axis -2 of 136"):
        load(ragged, "a")
    weight, scale = ragged.tensors.values()
    whole = ragged._replace(tensors={"weight": weight[:128], "scale": scale[:4]})
    assert_values(
        load(whole, "a"), oracle.fake_quantize(MATRIX[:128, :100], "e4m3fn", axis=(-2, -1))
    )


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        (jax.P(None, ("a", "b")), ValueError, r"cut a block of 'l\.weight'.* parts of 48"),
        (jax.P(("a", "b")), ValueError, r"does not fit 'l\.weight', of shape \(6, 192\)"),
        (jax.P(None, None, "a"), ValueError, r"does not fit 'l\.weight'"),
        (
            None,
            TypeError,
            r"must return a jax\.sharding\.Sharding or None; got 'a' for 'l\.weight'",
        ),
    ],
)
def test_a_bad_split_is_refused_by_name(spec, error, message, file):
    data, scale = oracle.quantize(MATRIX[:6], "e2m1")
    save_file({"l.weight_packed": data, "l.weight_scale": scale}, file)
    sharding = "a" if spec is None else jax.NamedSharding(make_mesh("auto"), spec)
    with pytest.raises(error, match=message):
        checkpoint.load(file, sharding=lambda *_: sharding)


def worker(address, rank, file):
    join_processes(address, rank)
    mesh = jax.make_mesh((2,), ("x",))
    specs = {"l.weight": jax.P(None, "x"), "table": jax.P("x")}
    tensors, peak = with_peak_memory(
        lambda: checkpoint.load(file, sharding=lambda name, _: jax.NamedSharding(mesh, specs[name]))
    )
    assert tensors["l.weight"].shape == (4096, 4096)
    np.savez(
        f"{file}.{rank}.npz",
        *(leaf.addressable_data(0) for leaf in jax.tree.leaves(tensors)),
        peak=peak,
    )
    jax.distributed.shutdown()


@pytest.mark.exhaustive
def test_each_process_reads_only_its_own_part(file):
    data, scale, table = write_large(file).values()
    in_two_processes(__file__, file)
    for rank in range(2):
        with np.load(f"{file}.{rank}.npz") as saved:
            halves = [np.split(x, 2, axis)[rank] for x, axis in ((data, 1), (scale, 1), (table, 0))]
            assert_same_bytes([saved[f"arr_{index}"] for index in range(3)], halves)
            assert saved["peak"] < 0.6 * file.stat().st_size


if __name__ == "__main__":
    worker(*sys.argv[1:])
