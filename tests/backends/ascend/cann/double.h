// A strict stand-in for CANN, written from the operators' manuals. It runs on the host, and shares
// no code with the handler. Like CANN it is three libraries, of which each needs those before it:
// runtime.cc, base.cc, and the operators. -DNO_V2 makes an older release.
//
// Knobs (DoubleSet):
//   fail_tensor   the nth aclCreateTensor from now on returns null
//   fail_plan     the status of the first phase
//   fail_launch   the status of the second phase
//   workspace     the size to ask for, plus 1; by default it is what the vendor's tiling asks for
//   context       the plugin makes current: 0 the stream's context, 1 none, 2 another
//   beta          float32 input is refused
//   idle          the kernel does nothing, for timing the handler
//   flush         the kernel has the device's documented corners
//   corrupt       the kernel gets one element wrong
//   silent        a failure leaves no message
// Counters (DoubleGet): tensors, executors (both live), misuses, launches, and the launches of each
// operator: tiles, axis, dual, matmul.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace cann_double {

using Dims = std::vector<int64_t>;
enum Type { kF32 = 0, kF16 = 1, kBf16 = 27, kE5M2 = 35, kE4M3, kE8M0, kE2M1 = 40, kE1M2 };
enum Status { kNull = 161001, kInvalid = 161002, kRuntime = 361001 };
constexpr uint64_t kTilingBytes = 16 << 20;

struct Tensor {
  Dims dims, strides, storage;
  int type, format;
  int64_t offset;
  uint8_t* data;
};

struct Executor {
  const char* name;
  std::vector<const Tensor*> tensors;
  uint64_t workspace;
  std::function<void()> run;
};

// In the runtime.
int64_t Value(const char* name);
int64_t Add(const char* name, int64_t amount);
int Fail(int status, const std::string& why);
bool IsA950();
int CheckStream(void* stream);

// In the base library. `broken_rule` gives the first rule of the manual that the call breaks.
int Plan(Executor executor, const std::function<const char*()>& broken_rule, uint64_t* size,
         Executor** planned);
int Launch(void* workspace, uint64_t size, Executor* executor, void* stream);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int64_t Product(const Dims& dims, size_t from, size_t to) {
  int64_t product = 1;
  for (size_t i = from; i < to; ++i) product *= dims[i];
  return product;
}

inline bool IsFp4(int64_t type) { return type == kE2M1 || type == kE1M2; }

inline bool IsScale(const Tensor& scale, Dims dims, int64_t axis, int64_t block) {
  dims[axis] = CeilDiv(CeilDiv(dims[axis], block), 2);
  dims.push_back(2);
  return scale.type == kE8M0 && scale.dims == dims;
}

// The magnitude of a code with `mantissa` bits, in a format whose normal values start at 2^emin.
inline double Magnitude(uint32_t code, int mantissa, int emin) {
  const int exponent = code >> mantissa;
  const double fraction = std::ldexp(code & ((1u << mantissa) - 1), -mantissa);
  return exponent ? std::ldexp(1 + fraction, emin + exponent - 1) : std::ldexp(fraction, emin);
}

}  // namespace cann_double

#define SECOND_PHASE(name)                                                     \
  int name(void* workspace, uint64_t size, Executor* executor, void* stream) { \
    return Launch(workspace, size, executor, stream);                          \
  }
