"""Builds the real handler and the double of CANN, and joins them to JAX on the CPU.

CXXFLAGS adds compiler flags, such as sanitizers. With TEST_INSTALLED_HANDLER=1, the handler is
the one that `pip install ./ffi` built.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax

from jax_mxquant._backends import choice
from jax_mxquant._backends.ascend import AscendKernel

COMPILER = os.environ.get("CXX", "c++")
_HERE = Path(__file__).parent
_FFI = _HERE.parents[2] / "ffi"
KERNEL = AscendKernel(platforms=("cpu",), automatic=False, binding="MxQuantOnHost")


def compile_library(output, sources, *flags):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [COMPILER, "-std=c++17", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    command += ["-isystem", jax.ffi.include_dir(), *flags]
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    subprocess.run([*command, *sources, "-o", output, "-ldl"], check=True)


def build_cann(home, *flags, names=("libopapi_nn.so", "libnnopbase.so", "libacl_rt.so")):
    """One library, under each of the vendor's names."""
    compile_library(home / "lib64" / "double.so", [_HERE / "cann_double.cc"], "-O1", *flags)
    for name in names:
        (home / "lib64" / name).symlink_to("double.so")


def build(folder, optimization="-O0"):
    build_cann(folder)
    if not os.environ.get("TEST_INSTALLED_HANDLER"):
        package = shutil.copytree(_FFI / "jax_mxquant_ascend", folder / "jax_mxquant_ascend")
        compile_library(package / "libhandler.so", sorted(_FFI.glob("src/*.cc")), optimization)


def install(folder, home=None, name="double"):
    """Adds the backend `name`, with the handler in `folder` and the CANN in `home`."""
    home = Path(home or folder)
    sys.path.insert(0, str(folder))
    os.environ["ASCEND_HOME_PATH"] = str(home)
    choice.KERNELS[name] = KERNEL
    return Controls(home)


class Controls:
    """The double's knobs and counters."""

    def __init__(self, home):
        self.home = home

    @property
    def library(self):
        library = ctypes.CDLL(str(self.home / "lib64" / "double.so"))
        library.DoubleGet.restype = ctypes.c_int64
        return library

    def set(self, **knobs):
        for name, value in knobs.items():
            self.library.DoubleSet(name.encode(), ctypes.c_int64(value))

    def set_chip(self, name):
        self.library.DoubleSetChip(name and name.encode())

    def reset(self):
        self.library.DoubleReset()

    def __getitem__(self, counter):
        return self.library.DoubleGet(counter.encode())
