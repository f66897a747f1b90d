"""`backend=None` works on every Ascend machine, and a name says why it does not."""

import dataclasses
import sys
import warnings

import jax
import oracle
import pytest
from products.reference import assert_close
from support import assert_same_bytes, normal, python

import jax_mxquant as mx
from backends.ascend import double
from jax_mxquant._backends import choice
from jax_mxquant._backends.ascend import calls, machine

X = normal((32, 64))


@pytest.fixture
def fresh(as_ascend):
    for forget in (machine.obstacle.cache_clear, choice._warn_once.cache_clear):
        forget()
    yield as_ascend
    machine.obstacle.cache_clear()


def assert_falls_back(reason, *, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_bytes(mx.quantize(X, "e2m1"), oracle.quantize(X, "e2m1"))
        rounded = oracle.float64(oracle.fake_quantize(X, "e4m3fn", scale_rule="rceil"))
        assert_close([mx.matmul(X, X.T)], [rounded @ rounded.T], 2**-8)
    assert [reason in str(each.message) for each in caught] == [True] * warns
    with pytest.raises(ValueError, match=f"backend='ascend' cannot run .*{reason}"):
        mx.quantize(X, "e2m1", backend="ascend")


def test_a_plugin_whose_hook_is_a_stub(fresh, monkeypatch):
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda name: None)
    assert_falls_back("the Ascend plugin did not register", warns=False)


def test_a_registration_that_goes_nowhere(fresh, monkeypatch):
    monkeypatch.setattr(calls, "AXIS", "never_registered")
    assert_falls_back("never_registered", warns=False)


def test_no_handler(fresh, monkeypatch):
    kernel = dataclasses.replace(double.AUTOMATIC, handlers="jax_mxquant_ascend")
    monkeypatch.setitem(choice.KERNELS, "ascend", kernel)
    monkeypatch.setitem(sys.modules, "jax_mxquant_ascend", None)
    assert_falls_back("pip install ./ffi", warns=True)


@pytest.mark.parametrize(
    ("chip", "reason"), [("Ascend910B1", "this chip is Ascend910B1"), (None, "the query failed")]
)
def test_no_950(chip, reason, fresh):
    fresh.set_chip(chip)
    assert_falls_back(reason, warns=False)


@pytest.mark.parametrize(
    ("knobs", "reason", "warns"),
    [
        ({"beta": 1}, "Upgrade to CANN 9.1.0", True),
        ({"fail_plan": 561112}, "operator package", True),
        ({"corrupt": 1}, "wrong bytes", False),
    ],
)
def test_a_cann_that_does_not_work(knobs, reason, warns, fresh):
    fresh.set(**knobs)
    assert_falls_back(reason, warns=warns)


PROGRAM = """
import sys, jax.numpy as jnp, jax_mxquant as mx
from backends.ascend import double
double.install(sys.argv[1], double.LIBRARIES[:1])
print(hex(mx.quantize(jnp.ones(32), "e2m1", backend="double").data[0]))
"""


def outcome(cann, *path):
    env = {"ASCEND_HOME_PATH": str(cann.home), "LD_LIBRARY_PATH": ":".join(map(str, path))}
    result = python("-c", PROGRAM, cann.home, env=env)
    return result.stdout or result.stderr


@pytest.mark.exhaustive
def test_libraries_are_found_on_the_loader_path_alone(cann):
    assert outcome(cann, cann.home / "lib64") == "0x66\n"
    assert "source its set_env.sh" in outcome(cann)


@pytest.mark.exhaustive
def test_an_old_cann(cann, tmp_path):
    double.build_operators(cann.home, tmp_path / "libopapi.so", "-DNO_V2")
    (tmp_path / "libnnopbase.so").symlink_to(cann.home / "lib64" / "libnnopbase.so")
    assert "has no aclnnDynamicMxQuantV2. Upgrade to CANN 9.1.0" in outcome(cann, tmp_path)
