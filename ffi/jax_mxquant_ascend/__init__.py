"""The XLA FFI handler of jax_mxquant's Ascend backend. Loading it needs no CANN."""

import ctypes
from pathlib import Path

library = ctypes.CDLL(str(Path(__file__).with_name("libhandler.so")))
