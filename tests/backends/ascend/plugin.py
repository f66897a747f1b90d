"""The real handlers, each wrapped in what a plugin would do around it."""

import ctypes

import jax_mxquant_ascend

library = ctypes.CDLL("libplugin.so")  # `double.install` has loaded it.
library.PluginWrap(ctypes.c_void_p(jax_mxquant_ascend.library._handle))
