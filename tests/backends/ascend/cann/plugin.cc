// What a PJRT plugin does for a handler, and XLA's CPU backend does not: it makes a context
// current, and has a stream to give.

#include <dlfcn.h>

#include "xla/ffi/api/c_api.h"

extern "C" void* DoubleEnter();
extern "C" void DoubleLeave();

namespace {

void* handlers;
thread_local void* stream;

XLA_FFI_Error* Call(const char* name, XLA_FFI_CallFrame* given) {
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = stream;
    return nullptr;
  };
  const XLA_FFI_Api* own = given->api;
  given->api = &api;
  stream = DoubleEnter();
  XLA_FFI_Error* error = reinterpret_cast<XLA_FFI_Handler*>(dlsym(handlers, name))(given);
  DoubleLeave();
  given->api = own;
  return error;
}

}  // namespace

#define WRAP(name) \
  extern "C" XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { return Call(#name, frame); }

WRAP(jax_mxquant_aclnnDynamicBlockMxQuant)
WRAP(jax_mxquant_aclnnDynamicMxQuant)
WRAP(jax_mxquant_aclnnDynamicMxQuantWithDualAxis)
WRAP(jax_mxquant_aclnnQuantMatmulV5)

extern "C" void PluginWrap(void* library) { handlers = library; }
