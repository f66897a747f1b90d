"""The real handler, from a jitted program, against the double of CANN."""

import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import oracle
import pytest
from support import assert_same_bytes, normal, python

import jax_mxquant as mx
from backends.ascend import double
from jax_mxquant._cli import selfcheck

X = normal((40, 66))


pytestmark = pytest.mark.usefixtures("device")


def dual(x, format, **options):
    return tuple(oracle.quantize(x, format, axis=axis, **options) for axis in (-1, -2))


def product(x, format, backend):
    q = mx.quantize(np.sign(x), format)
    return mx.einsum("mk,nk->mn", q, q, backend=backend)


OPERATORS = {
    "tiles": (mx.dynamic_block_mx_quant, oracle.dynamic_block_mx_quant),
    "axis": (mx.dynamic_mx_quant, oracle.dynamic_mx_quant),
    "dual": (mx.quantize_dual, dual),
    "matmul": (product, lambda x, _: np.inner(np.sign(x), np.sign(x)).astype(x.dtype)),
}


@pytest.fixture(params=OPERATORS)
def run(request):
    """Runs an operator through the double, and checks its result."""
    ours, expected = OPERATORS[request.param]

    def run(x=X):
        got = jax.block_until_ready(ours(x, "e2m1", backend="double"))
        assert_same_bytes(got, expected(x, "e2m1"))

    return run


def fails(message):
    # jax raises ValueError when a program fails that has run before.
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


@pytest.mark.parametrize("workspace", [0, 1, 64 * 2**20])
def test_any_workspace_that_fits(workspace, run, cann):
    cann.set(workspace=workspace + 1)
    run()
    assert cann["launches"] == 1


def test_too_much_workspace(run, cann):
    cann.set(workspace=2**27 + 1)
    with fails(r"asks for a workspace of 134217728 bytes, and 671\d+ are reserved"):
        run()
    assert cann["launches"] == 0


@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_descriptor_fails(nth, run, cann):
    cann.set(fail_tensor=nth)
    with fails("aclCreateTensor returned null. CANN says: EZ1001: the tensor was told to fail"):
        run()
    run()


@pytest.mark.parametrize(
    ("phase", "call"), [("plan", r"aclnn\w+GetWorkspaceSize"), ("launch", r"aclnn\w+(?<!Size)")]
)
@pytest.mark.parametrize(
    ("status", "name"),
    [
        (161001, "PARAM_NULLPTR"),
        (161002, "PARAM_INVALID"),
        (361001, "RUNTIME_ERROR"),
        (561000, "ERR_INNER:"),
        (561103, "INNER_NULLPTR"),
        (561001, "INFERSHAPE"),
        (561002, "TILING"),
        (561003, "FIND_KERNEL"),
        (561107, "OPP_PATH"),
        (561112, "KERNEL_PKG"),
        (-1, "unknown"),
    ],
)
def test_a_phase_fails(phase, call, status, name, run, cann):
    cann.set(**{f"fail_{phase}": status})
    with fails(f"{call} returned {status} .*{name}.* the {phase} was told to fail"):
        run()


def test_a_failure_without_a_message(run, cann):
    cann.set(fail_plan=161002, silent=1)
    with fails(r"CANN says: \(nothing\)"):
        run()


@pytest.mark.parametrize(("context", "status"), [(1, "107002 .*NULL"), (2, "107003 .*STREAM")])
def test_the_streams_context_is_not_current(context, status, run, cann):
    cann.set(context=context)
    with fails(status):
        run()


def test_the_dual_operator_with_its_later_option(cann):
    got = mx.quantize_dual(normal((2, 3, 40, 66)), "e2m1", scale_rule="rceil", backend="double")
    assert_same_bytes(got, dual(normal((2, 3, 40, 66)), "e2m1", scale_rule="rceil"))
    assert (cann["launches"], cann["dual"]) == (1, 1)


def test_threads(run, cann):
    inputs = [jax.device_put(normal((40, 66), seed=i), jax.devices()[i % 4]) for i in range(32)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, inputs))
    assert cann["launches"] == 32


def test_the_double_is_strict(monkeypatch):
    """With the Python side's own checks taken out, a call against the manual fails."""
    for checked in (double.BY_NAME, double.BY_NAME.multiplier):
        monkeypatch.setattr(type(checked), "refusal", lambda *_: None)
    with fails("161002 .* dtype of x"):
        mx.quantize(normal((3, 20), "float32"), "e2m1", backend="double").data.block_until_ready()
    with fails("161002 .* dtypes of x1 and x2"):
        product(X, "e1m2", "double").block_until_ready()


@pytest.mark.exhaustive
def test_self_check(as_ascend, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["selfcheck", "--dtype", "bfloat16", "--shape", "70", "66"])
    selfcheck.main()
    assert capsys.readouterr().out.splitlines()[-1] == "9 close, 30 not taken, 82 same"
    assert all(as_ascend[name] for name in OPERATORS)


@pytest.mark.exhaustive
def test_the_self_check_tells_the_documented_from_the_wrong(as_ascend):
    every = selfcheck.cases("ascend", [np.dtype("bfloat16")], (70, 66), everything=True)
    first = {case.form: case for case in reversed(list(every))}
    cases = [first[form] for form in ("tiles", "rows", "dual", "fake", "training step")]
    for knobs, expected in [
        ({}, {"same": 4, "close": 1}),
        ({"flush": 1}, {"same": 2, "documented": 2, "close": 1}),
        ({"corrupt": 1}, {"DIFFERENT": 5}),
    ]:
        as_ascend.set(**knobs)
        assert selfcheck.check("ascend", cases) == expected


def test_self_check_without_a_device():
    result = python("-m", "jax_mxquant.selfcheck", env={"JAX_PLATFORMS": "cpu"})
    assert result.returncode == 1
    assert result.stderr.startswith("error: backend='ascend' cannot run")
