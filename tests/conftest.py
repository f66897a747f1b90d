import shutil
import zlib
from collections import defaultdict

import jax
import pytest

pytest.register_assert_rewrite("support")

import support  # noqa: E402
from backends.ascend import double  # noqa: E402
from backends.interpreter import Interpreter  # noqa: E402

from jax_mxquant._backends import choice  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


SAMPLE = 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test, all cases but a fixed few are `exhaustive`."""
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        if item.get_closest_marker("sampled"):
            cases[item.path, item.originalname].append(item)
    for group in cases.values():
        for item in group[SAMPLE:]:
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="session")
def cann(tmp_path_factory):
    """Builds the handler and the double of CANN, and adds them as the backend "double"."""
    if not shutil.which(double.COMPILER):
        pytest.skip("needs a C++ compiler")
    folder = tmp_path_factory.mktemp("cann")
    double.build(folder)
    return double.install(folder)


@pytest.fixture(
    params=[
        "xla",
        pytest.param("interpreter", marks=support.needs_mosaic),
        "double",
        *["gpu"] * (jax.default_backend() == "gpu"),
    ]
)
def backend(request):
    """The name of each backend that can run on this machine."""
    if request.param in ("interpreter", "double") and jax.default_backend() != "cpu":
        pytest.skip("runs on the CPU")
    if request.param == "interpreter":
        choice.KERNELS["interpreter"] = Interpreter()
    if request.param == "double":
        request.getfixturevalue("cann")
    return request.param
