"""The real handler, from a jitted program, against the double of CANN."""

import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import oracle
import pytest
from support import assert_same_bytes, normal, python

import jax_mxquant as mx
from backends.ascend import double
from jax_mxquant import selfcheck
from jax_mxquant._backends import choice

X = normal((40, 66))


@pytest.fixture(autouse=True)
def nothing_leaks(cann):
    cann.reset()
    yield
    counts = [cann[name] for name in ("tensors", "executors", "misuses")]
    cann.reset()
    assert counts == [0, 0, 0]


@pytest.fixture(params=["dynamic_block_mx_quant", "dynamic_mx_quant"])
def run(request):
    """Runs an operator through the double, and checks its result."""

    def run(x=X):
        got = jax.block_until_ready(getattr(mx, request.param)(x, "e2m1", backend="double"))
        assert_same_bytes(got, getattr(oracle, request.param)(x, "e2m1"))

    return run


def fails(message):
    # jax raises ValueError when a program fails that has run before.
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


@pytest.mark.parametrize("workspace", [0, 1, 16 * 2**20])
def test_any_workspace_that_fits(workspace, run, cann):
    cann.set(workspace=workspace + 1)
    run()
    assert cann["launches"] == 1


def test_too_much_workspace(run, cann):
    cann.set(workspace=2**25 + 1)
    with fails(r"asks for a workspace of 33554432 bytes, and 16777728 are reserved"):
        run()
    assert cann["launches"] == 0


@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_descriptor_fails(nth, run, cann):
    cann.set(fail_tensor=nth)
    with fails("aclCreateTensor returned null. CANN says: EZ1001: the tensor was told to fail"):
        run()
    run()


@pytest.mark.parametrize(
    ("phase", "call"), [("plan", "QuantGetWorkspaceSize"), ("launch", "Quant")]
)
@pytest.mark.parametrize(
    ("status", "name"),
    [
        (161001, "PARAM_NULLPTR"),
        (161002, "PARAM_INVALID"),
        (361001, "RUNTIME_ERROR"),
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


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910_9391", None])
def test_wrong_chip(chip, run, cann):
    cann.set_chip(chip)
    with fails(f"this chip is {chip or 'unknown'}, .* Ascend 950PR or 950DT, or pass backend"):
        run()
    cann.set_chip("Ascend910_9599")
    run()


def test_threads(run, cann):
    inputs = [jax.device_put(normal((40, 66), seed=i), jax.devices()[i % 4]) for i in range(32)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, inputs))
    assert cann["launches"] == 32


def test_the_double_is_strict(run, monkeypatch):
    """With the Python side's own checks taken out, a call against the manual fails."""
    monkeypatch.setattr(type(double.KERNEL), "refusal", lambda *_: None)
    with fails("161002 .* dtype of x"):
        run(normal((3, 20), "float32"))


PROGRAM = """
import sys, jax, jax.numpy as jnp, jax_mxquant as mx
from backends.ascend import double
double.install(*sys.argv[1:3])
if "--no-handler" in sys.argv:
    sys.modules["jax_mxquant_ascend"] = None
x = jnp.ones((32, 32), jnp.bfloat16)
for call in (
    lambda: mx.dynamic_mx_quant(x, "e2m1", backend="double"),
    lambda: mx.dynamic_mx_quant(x, "e2m1", scale_alg=2, backend="double"),
    lambda: mx.dynamic_mx_quant(x.astype(float), "e2m1", backend="double"),
    lambda: mx.dynamic_block_mx_quant(x, "e2m1", backend="double"),
):
    try:
        print(hex(call()[0].tolist()[0][0]))
    except RuntimeError as error:
        print(str(error).splitlines()[0])
"""


def outcomes(cann, home, *flags):
    result = python("-c", PROGRAM, cann.home, home, *flags)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == 4
    return result.stdout.splitlines()


def test_handler_not_installed(cann):
    assert all(
        "Run `pip install ./ffi`" in line for line in outcomes(cann, cann.home, "--no-handler")
    )


def test_library_not_found(cann, tmp_path):
    for line in outcomes(cann, tmp_path):
        assert "libopapi_nn.so was not found" in line
        assert "set_env.sh" in line


def test_an_old_cann_with_its_old_library_names(cann, tmp_path):
    names = "libopapi.so", "libnnopbase.so", "libascendcl.so"
    double.build_cann(tmp_path, "-DNO_V2", "-DNO_BLOCK_OPERATOR", names=names)
    plain, v2, float32, tiles = outcomes(cann, tmp_path)
    assert plain == "0x66"
    assert "has no aclnnDynamicMxQuantV2. Upgrade to CANN 9.1" in v2
    assert "takes no float32 input. Upgrade to CANN 9.1" in float32
    assert "has no aclnnDynamicBlockMxQuant. Upgrade to CANN 9.1" in tiles


@pytest.fixture
def self_check(monkeypatch, capsys):
    monkeypatch.setitem(choice.KERNELS, "ascend", double.KERNEL)
    monkeypatch.setattr(sys, "argv", ["selfcheck", "--dtype", "bfloat16", "--shape", "70", "66"])

    def run():
        selfcheck.main()
        return capsys.readouterr().out.splitlines()

    yield run
    jax.clear_caches()  # They hold programs in which "ascend" is the double.


def test_self_check(self_check, cann, capsys):
    *cases, summary = self_check()
    assert summary == f"{len(cases)} same"
    assert len(cases) == 56
    cann.set(flush=1)
    assert "documented" in self_check()[-1]
    cann.set(corrupt=1)
    with pytest.raises(SystemExit, match="1"):
        self_check()
    assert capsys.readouterr().out.splitlines()[-1] == "56 DIFFERENT"


def test_self_check_without_a_device():
    result = python("-m", "jax_mxquant.selfcheck", env={"JAX_PLATFORMS": "cpu"})
    assert result.returncode == 1
    assert result.stderr.startswith("error: backend='ascend' cannot run")
