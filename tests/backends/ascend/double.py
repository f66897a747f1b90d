"""Builds the real handler and the double of CANN, and joins them to JAX on the CPU.

CXXFLAGS adds compiler flags, such as sanitizers. With TEST_INSTALLED_HANDLER=1, the handler is
the one that `pip install ./ffi` built.
"""

import ctypes
import dataclasses
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax

from jax_mxquant._backends import choice
from jax_mxquant._backends.ascend import AscendKernel
from jax_mxquant._backends.ascend.matmul import QuantMatmul

COMPILER = os.environ.get("CXX", "c++")
_CANN = Path(__file__).with_name("cann")
_FFI = _CANN.parents[3] / "ffi"
AUTOMATIC = AscendKernel(platforms=("cpu",), handlers="backends.ascend.plugin")
BY_NAME = dataclasses.replace(AUTOMATIC, automatic=False, multiplier=QuantMatmul(automatic=False))
LIBRARIES = "libacl_rt.so", "libnnopbase.so", "libopapi_nn.so"


def compile_library(output, sources, *flags):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [COMPILER, "-std=c++17", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    command += ["-isystem", jax.ffi.include_dir(), f"-Wl,-soname,{output.name}"]
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    subprocess.run([*command, *sources, "-o", output, *flags, "-ldl"], check=True)


def build_operators(home, output, *flags):
    needed = [home / "lib64" / name for name in LIBRARIES[:2]]
    compile_library(output, [_CANN / "quantizers.cc", _CANN / "matmul.cc"], *needed, *flags)


def build(home, optimization="-O0"):
    runtime, base, operators = (home / "lib64" / name for name in LIBRARIES)
    compile_library(runtime, [_CANN / "runtime.cc"], optimization)
    compile_library(base, [_CANN / "base.cc"], runtime, optimization)
    build_operators(home, operators, "-O1")
    compile_library(home / "libplugin.so", [_CANN / "plugin.cc"], runtime, optimization)
    if not os.environ.get("TEST_INSTALLED_HANDLER"):
        package = shutil.copytree(_FFI / "jax_mxquant_ascend", home / "jax_mxquant_ascend")
        compile_library(package / "libhandler.so", sorted(_FFI.glob("src/*.cc")), optimization)


def install(home, libraries=LIBRARIES):
    """Adds the backend "double". Libraries that are not loaded here must be on the loader path."""
    home = Path(home)
    sys.path.insert(0, str(home))
    for path in [*(home / "lib64" / name for name in libraries), home / "libplugin.so"]:
        ctypes.CDLL(str(path))
    choice.KERNELS["double"] = BY_NAME
    return Controls(home)


class Controls:
    """The double's knobs and counters."""

    def __init__(self, home):
        self.home, self.library = home, ctypes.CDLL(LIBRARIES[0])
        self.library.DoubleGet.restype = ctypes.c_int64

    def set(self, **knobs):
        for name, value in knobs.items():
            self.library.DoubleSet(name.encode(), ctypes.c_int64(value))

    def set_chip(self, name):
        self.library.DoubleSetChip(name and name.encode())

    def reset(self):
        self.library.DoubleReset()

    def __getitem__(self, counter):
        return self.library.DoubleGet(counter.encode())
