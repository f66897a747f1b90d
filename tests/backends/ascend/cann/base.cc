// libnnopbase.so: tensors and executors, and what the two phases of all operators share.

#include <cstring>
#include <mutex>
#include <set>

#include "double.h"

namespace cann_double {
namespace {

std::mutex mutex;
std::set<const void*> live;

template <typename T>
T* Admit(const char* counter, T* object) {
  std::lock_guard<std::mutex> lock(mutex);
  live.insert(object);
  Add(counter, 1);
  return object;
}

// To destroy an object that is not live is a misuse.
template <typename T>
int Destroy(const char* counter, const T* object) {
  std::lock_guard<std::mutex> lock(mutex);
  if (!live.erase(object)) {
    Add("misuses", 1);
    return kNull;
  }
  Add(counter, -1);
  delete object;
  return 0;
}

bool IsLive(const void* object) {
  std::lock_guard<std::mutex> lock(mutex);
  return live.count(object);
}

bool IsPlain(const Tensor& t) {
  for (size_t i = 0; i < t.dims.size(); ++i) {
    if (t.dims[i] < 1 || t.strides[i] != Product(t.dims, i + 1, t.dims.size())) return false;
  }
  return t.format == 2 && t.offset == 0 && t.storage == t.dims && t.data &&
         reinterpret_cast<uintptr_t>(t.data) % 32 == 0;
}

}  // namespace

int Plan(Executor executor, const std::function<const char*()>& broken_rule, uint64_t* size,
         Executor** planned) {
  if (!size || !planned) return Fail(kNull, "null argument");
  for (const Tensor* tensor : executor.tensors) {
    if (!IsLive(tensor)) return Fail(kNull, "null argument");
    if (!IsPlain(*tensor)) return Fail(kInvalid, "a tensor is empty, unaligned or not plain ND");
  }
  if (!IsA950()) return Fail(kRuntime, "unsupported chip");
  if (const char* rule = broken_rule()) return Fail(kInvalid, rule);
  if (int status = Value("fail_plan")) return Fail(status, "the plan was told to fail");
  if (int64_t asked = Value("workspace")) executor.workspace = asked - 1;
  *size = executor.workspace;
  *planned = Admit("executors", new Executor(executor));
  return 0;
}

int Launch(void* workspace, uint64_t size, Executor* planned, void* stream) {
  const Executor executor = IsLive(planned) ? *planned : Executor{};
  if (Destroy("executors", planned)) return Fail(kNull, "the executor is not live");
  for (const Tensor* tensor : executor.tensors) {
    if (!IsLive(tensor)) return Fail(kNull, "a tensor was destroyed before the launch");
  }
  if (size != executor.workspace || (size == 0) != (workspace == nullptr)) {
    return Fail(kInvalid, "not the workspace that was asked for");
  }
  if (int status = CheckStream(stream)) return status;
  if (int status = Value("fail_launch")) return Fail(status, "the launch was told to fail");
  if (!Value("idle")) {
    executor.run();
    if (size) std::memset(workspace, 0xA5, size);
  }
  Add("launches", 1);
  Add(executor.name, 1);
  return 0;
}

extern "C" {

Tensor* aclCreateTensor(const int64_t* dims, uint64_t rank, int type, const int64_t* strides,
                        int64_t offset, int format, const int64_t* storage, uint64_t storage_rank,
                        void* data) {
  if (Value("fail_tensor") && !Add("fail_tensor", -1)) {
    Fail(kNull, "the tensor was told to fail");
    return nullptr;
  }
  return Admit("tensors", new Tensor{Dims(dims, dims + rank), Dims(strides, strides + rank),
                                     Dims(storage, storage + storage_rank), type, format, offset,
                                     static_cast<uint8_t*>(data)});
}

int aclDestroyTensor(const Tensor* tensor) { return Destroy("tensors", tensor); }

int aclDestroyAclOpExecutor(Executor* executor) { return Destroy("executors", executor); }

}  // extern "C"
}  // namespace cann_double
