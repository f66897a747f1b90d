import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checkpoint.samples import FP8_LAYER, W
from safetensors.numpy import save_file
from support import normal, python

import jax_mxquant as mx
from jax_mxquant import _terminal
from jax_mxquant._cli import survey


def table(output):
    return {line.split()[0]: line.split()[1:] for line in output.splitlines()[2:]}


def test_built_in_example():
    result = python("-W", "error", "-m", "jax_mxquant")
    assert result.returncode == 0, result.stderr
    assert list(table(result.stdout)) == list(oracle.VENDOR_FORMATS)


def test_a_folder_of_weights(run, tmp_path, monkeypatch):
    weights = {
        "a": normal((64, 64), jnp.float32, std=30),
        "odd": normal((2, 32, 63), std=20),
        "zeros": np.zeros((64, 64), np.float32),
    }
    others = {"bias": normal((64,)), "ids": np.ones((4, 4), np.int32), "mask": normal((1, 1, 4, 4))}
    others |= {
        "fp8.weight": normal((4, 4), "float8_e4m3fn"),
        "fp8.weight_scale_inv": normal((2, 2)),
    }
    save_file(weights | others, tmp_path / "model.safetensors")
    monkeypatch.setattr(_terminal, "_QUIET_SECONDS", 0)
    output = run(tmp_path)
    assert "3 weight matrices" in output.out
    assert "2 integer or FP8 matrices are left out" in output.err
    assert "1 tensors of rank 4 or more are left out, such as 'mask'" in output.err
    assert "0.00/40.8k" in output.err
    for format, (before, _, after, _, sqnr, *_, backend) in table(output.out).items():
        signal = noise = 0
        for x in weights.values():
            restored = oracle.fake_quantize(x, format, axis=(-2, -1))
            signal += np.sum(oracle.float64(x) ** 2)
            noise += np.sum((oracle.float64(x) - oracle.float64(restored)) ** 2)
        assert float(sqnr) == pytest.approx(10 * np.log10(signal / noise), abs=0.006)
        assert (before, after, backend) == (
            "40.8",
            "7.0" if format in oracle.FP4 else "13.1",
            "xla",
        )


def test_a_mask_does_not_spoil_the_figures(run, tmp_path):
    tensors = {"exact": np.ones((4, 4), np.float32), "mask": np.full((4, 4), -np.inf, np.float32)}
    save_file(tensors, tmp_path / "model.safetensors")
    output = run(tmp_path)
    assert "'mask' holds NaN or infinity" in output.err
    assert table(output.out)["e2m1"][4] == "inf"


def test_no_sqnr_without_a_finite_matrix(run, tmp_path):
    save_file({"a": np.full((4, 4), np.nan, np.float32)}, tmp_path / "model.safetensors")
    assert table(run(tmp_path).out)["e2m1"][4] == "n/a"


def test_what_is_already_in_mx_has_no_error_to_report(run, tmp_path):
    save_file(FP8_LAYER, tmp_path / "model.safetensors")
    output = run(tmp_path)
    assert "1 matrices are already in MX" in output.err
    assert {row[4] for row in table(output.out).values()} == {"n/a"}


def test_each_operator_runs_once_for_a_matrix(run, tmp_path, monkeypatch):
    def counted(x, format):
        jax.debug.callback(lambda: calls.append(format))
        return operator(x, format)

    calls, operator = [], mx.dynamic_block_mx_quant
    monkeypatch.setattr(mx, "dynamic_block_mx_quant", counted)
    monkeypatch.setattr(survey, "_operator", survey._operator.__wrapped__)
    save_file({"a": W}, tmp_path / "model.safetensors")
    run(tmp_path)
    jax.effects_barrier()
    assert sorted(calls) == sorted(oracle.VENDOR_FORMATS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (b"junk", "not a safetensors file"),
        ({"bias": normal((4,))}, "holds no weight matrix"),
        ({"conv": normal((4, 4, 3, 3))}, "rank 4 or more are left out, such as 'conv'"),
    ],
)
def test_a_bad_file_gets_one_line(content, message, run, tmp_path):
    file = tmp_path / "model.safetensors"
    if isinstance(content, bytes):
        file.write_bytes(content)
    elif content:
        save_file(content, file)
    with pytest.raises(SystemExit, match=rf"^error: .*model\.safetensors .*{message}.*$"):
        run(file)


def test_importing_starts_no_backend_and_needs_no_extra():
    program = """
import sys, jax, jax_mxquant
assert not {"safetensors", "flax", "optax", "jax.experimental.pallas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # which is refused once a backend has started
assert len(jax.devices("cpu")) == 3
"""
    result = python("-W", "error", "-c", program)
    assert result.returncode == 0, result.stderr
