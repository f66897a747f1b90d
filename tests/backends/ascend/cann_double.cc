// A strict stand-in for CANN's libraries, written from the operators' manuals. It runs on the
// host, and shares no code with the handler. -DNO_V2 and -DNO_BLOCK_OPERATOR make older releases.
//
// Knobs (DoubleSet):
//   fail_tensor   the nth aclCreateTensor from now on returns null
//   fail_plan     the status of the first phase
//   fail_launch   the status of the second phase
//   workspace     the size to ask for, plus 1; by default it is what the vendor's tiling asks for
//   idle          the kernel does nothing, for timing the handler
//   flush         the kernel has the device's documented corners
//   corrupt       the kernel gets one element wrong
//   silent        a failure leaves no message
// Counters (DoubleGet): tensors, executors (both live), launches, misuses.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace {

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

struct Job {
  const Tensor *x, *y, *scale1, *scale2;  // scale2 is null for the operator with one axis
  int64_t axis, block, dst_type, scale_alg;
  double dst_type_max;
  std::string round_mode;
  uint64_t workspace = 0;
};

std::mutex mutex;
std::set<const Tensor*> tensors;
std::set<const Job*> executors;
std::map<std::string, int64_t> values;
std::string chip = "Ascend950PR_9599";
thread_local std::string message, message_read;

int64_t Value(const char* name) {
  std::lock_guard<std::mutex> lock(mutex);
  return values[name];
}

int Fail(int status, const std::string& why) {
  message = "EZ1001: " + why;
  return status;
}

// Takes an object out of the live ones. Using one that is not live is a misuse.
template <typename T>
bool Retire(std::set<const T*>& live, const T* object) {
  std::lock_guard<std::mutex> lock(mutex);
  const bool was_live = live.erase(object);
  values["misuses"] += !was_live;
  return was_live;
}

bool IsLive(const Tensor* tensor) {
  std::lock_guard<std::mutex> lock(mutex);
  return tensors.count(tensor);
}

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t Product(const Dims& dims, size_t from, size_t to) {
  int64_t product = 1;
  for (size_t i = from; i < to; ++i) product *= dims[i];
  return product;
}

bool IsFp4(int64_t type) { return type == kE2M1 || type == kE1M2; }

bool IsPlain(const Tensor& t) {
  for (size_t i = 0; i < t.dims.size(); ++i) {
    if (t.dims[i] < 1 || t.strides[i] != Product(t.dims, i + 1, t.dims.size())) return false;
  }
  return t.format == 2 && t.offset == 0 && t.storage == t.dims && t.data &&
         reinterpret_cast<uintptr_t>(t.data) % 32 == 0;
}

bool IsScale(const Tensor& scale, Dims dims, int64_t axis, int64_t block) {
  dims[axis] = CeilDiv(CeilDiv(dims[axis], block), 2);
  dims.push_back(2);
  return scale.type == kE8M0 && scale.dims == dims;
}

// The first rule of the manuals that the job breaks, or null.
const char* BrokenRule(Job& job, bool v2) {
  const Tensor& x = *job.x;
  const bool tiles = job.scale2, fp4 = IsFp4(job.dst_type);
  const int64_t rank = x.dims.size();
  for (const Tensor* tensor : {job.x, job.y, job.scale1, job.scale2}) {
    if (tensor && !IsPlain(*tensor)) return "a tensor is empty, unaligned or not contiguous ND";
  }
  if (tiles ? rank < 2 || rank > 3 : rank < 1 || rank > 7) return "rank of x";
  if (job.axis < -rank || job.axis >= rank) return "axis";
  job.axis = (job.axis + rank) % rank;
  if (job.block < 32 || job.block > 1024 || job.block % 32) return "blocksize";
  const bool f32_allowed = !tiles && job.block == 32 && x.dims[job.axis] >= 32;
  if (x.type != kF16 && x.type != kBf16 && !(x.type == kF32 && f32_allowed)) return "dtype of x";
  if (!fp4 && job.dst_type != kE5M2 && job.dst_type != kE4M3) return "dstType";
  if (job.y->type != job.dst_type || job.y->dims != x.dims) return "dtype or shape of y";
  if (fp4 && x.dims.back() % 2) return "FP4 needs an even last axis";
  const std::string& mode = job.round_mode;
  if (mode != "rint" && !(fp4 && (mode == "floor" || mode == "round"))) return "roundMode";
  const bool alg1 = job.scale_alg == 1 && !fp4 && !tiles;
  const bool alg2 = job.scale_alg == 2 && job.dst_type == kE2M1 && job.block == 32 && v2;
  if (job.scale_alg != 0 && !alg1 && !alg2) return "scaleAlg";
  const double top = job.dst_type_max;
  if (top != 0 && !(alg2 && (top == 6 || top == 7))) return "dstTypeMax";
  if (!IsScale(*job.scale1, x.dims, job.axis, job.block)) return "dtype or shape of the scale";
  if (tiles && !IsScale(*job.scale2, x.dims, rank - 2, 32)) return "dtype or shape of scale2";
  return nullptr;
}

int Plan(Job job, bool tiles, bool v2, const char* round_mode, uint64_t* size, Job** executor) {
  if (!job.x || !job.y || !job.scale1 || (tiles && !job.scale2) || !size || !executor) {
    return Fail(kNull, "null argument");
  }
  if (chip.find("95") == std::string::npos) return Fail(kRuntime, "unsupported chip");
  job.round_mode = round_mode ? round_mode : "rint";
  if (const char* rule = BrokenRule(job, v2)) return Fail(kInvalid, rule);
  if (int status = Value("fail_plan")) return Fail(status, "the plan was told to fail");
  const int64_t scale_bytes = Product(job.scale1->dims, 0, job.scale1->dims.size());
  job.workspace = kTilingBytes + (tiles ? 0 : CeilDiv(scale_bytes, 512) * 512);
  if (int64_t asked = Value("workspace")) job.workspace = asked - 1;
  *size = job.workspace;
  *executor = new Job(job);
  std::lock_guard<std::mutex> lock(mutex);
  executors.insert(*executor);
  return 0;
}

// The magnitude of a code with `mantissa` bits, in a format whose normal values start at 2^emin.
double Magnitude(uint32_t code, int mantissa, int emin) {
  const int exponent = code >> mantissa;
  const double fraction = std::ldexp(code & ((1u << mantissa) - 1), -mantissa);
  return exponent ? std::ldexp(1 + fraction, emin + exponent - 1) : std::ldexp(fraction, emin);
}

double Read(const Tensor& x, int64_t i) {
  const int bytes = x.type == kF32 ? 4 : 2, sign = 8 * bytes - 1;
  const int mantissa = x.type == kF32 ? 23 : x.type == kF16 ? 10 : 7;
  uint32_t bits = 0;
  std::memcpy(&bits, x.data + i * bytes, bytes);
  const uint32_t code = bits & ((1u << sign) - 1);
  if (code >> mantissa == (1u << (sign - mantissa)) - 1) return INFINITY;  // or NaN: the same here
  return std::copysign(Magnitude(code, mantissa, x.type == kF16 ? -14 : -126),
                       bits >> sign ? -1 : 1);
}

std::vector<double> Elements(int64_t type) {
  const std::map<int64_t, std::vector<int>> formats = {
      {kE5M2, {124, 2, -14}}, {kE4M3, {127, 3, -6}}, {kE2M1, {8, 1, 0}}, {kE1M2, {8, 2, 0}}};
  const std::vector<int>& format = formats.at(type);
  std::vector<double> elements;
  for (int code = 0; code < format[0]; ++code) {
    elements.push_back(Magnitude(code, format[1], format[2]));
  }
  return elements;
}

int ScaleByte(const Job& job, double top, double largest) {
  if (std::isinf(top)) return 255;
  if (top == 0) return 0;
  int exponent = std::ilogb(top) - std::ilogb(largest);
  if (job.scale_alg == 2) {
    largest = job.dst_type_max ? job.dst_type_max : 6;
    if (job.x->type == kF16) {  // The maximum is rounded to bfloat16 first.
      const double step = std::ldexp(1, std::ilogb(top) - 7);
      top = std::nearbyint(top / step) * step;
    }
  }
  if (job.scale_alg != 0 && top > std::ldexp(largest, exponent)) ++exponent;
  return std::clamp(exponent + 127, 0, 254);
}

int Code(const Job& job, const std::vector<double>& elements, double value) {
  const double magnitude = std::min(std::abs(value), elements.back());
  int code = std::lower_bound(elements.begin(), elements.end(), magnitude) - elements.begin();
  if (elements[code] > magnitude) {
    const double middle = (elements[code - 1] + elements[code]) / 2;
    const bool tie_goes_down = job.round_mode == "rint" && code % 2;
    code -= job.round_mode == "floor"
                ? value > 0
                : magnitude < middle || (magnitude == middle && tie_goes_down);
  }
  return code + std::signbit(value) * (IsFp4(job.dst_type) ? 8 : 128);
}

// x is [outer, rows, columns], and a block is `height` rows of `width` columns.
void Run(const Job& job) {
  const Dims& dims = job.x->dims;
  const bool tiles = job.scale2, fp4 = IsFp4(job.dst_type);
  const size_t axis = tiles ? dims.size() - 2 : job.axis;
  const int64_t outer = Product(dims, 0, axis), rows = dims[axis];
  const int64_t columns = Product(dims, axis + 1, dims.size());
  const int64_t height = job.block, width = tiles ? 32 : 1;
  const int64_t row_pairs = CeilDiv(rows, 2 * height), column_pairs = CeilDiv(columns, 64);
  const Tensor* down = tiles ? job.scale2 : job.scale1;
  const std::vector<double> elements = Elements(job.dst_type);
  const bool flush = Value("flush") && !tiles && job.scale_alg != 1;

  std::memset(job.y->data, 0, outer * rows * columns / (fp4 ? 2 : 1));
  for (const Tensor* scale : {job.scale1, down}) {
    std::memset(scale->data, 0, Product(scale->dims, 0, scale->dims.size()));
  }
  for (int64_t o = 0; o < outer; ++o) {
    for (int64_t i = 0; i * height < rows; ++i) {
      for (int64_t j = 0; j * width < columns; ++j) {
        const auto each = [&](auto visit) {
          for (int64_t m = i * height; m < std::min(rows, (i + 1) * height); ++m) {
            for (int64_t n = j * width; n < std::min(columns, (j + 1) * width); ++n) {
              visit(m, n, (o * rows + m) * columns + n);
            }
          }
        };
        double top = 0;
        each([&](auto, auto, int64_t at) { top = std::max(top, std::abs(Read(*job.x, at))); });
        const int scale = ScaleByte(job, top, elements.back());
        each([&](int64_t m, int64_t n, int64_t at) {
          double value = scale == 255 ? 0 : std::ldexp(Read(*job.x, at), 127 - scale);
          if (flush && scale == 0) value = std::copysign(0, value);
          job.y->data[fp4 ? at / 2 : at] |= Code(job, elements, value) << (fp4 ? at % 2 * 4 : 0);
          down->data[((o * row_pairs + i / 2) * columns + n) * 2 + i % 2] = scale;
          if (tiles) job.scale1->data[(o * rows + m) * column_pairs * 2 + j] = scale;
        });
      }
    }
  }
  job.y->data[0] ^= Value("corrupt");
}

int Launch(void* workspace, uint64_t size, Job* executor) {
  if (!Retire<Job>(executors, executor)) return Fail(kNull, "the executor is not live");
  const Job job = *executor;
  delete executor;
  for (const Tensor* tensor : {job.x, job.y, job.scale1, job.scale2}) {
    if (tensor && !IsLive(tensor)) return Fail(kNull, "a tensor was destroyed before the launch");
  }
  if (size != job.workspace || (size == 0) != (workspace == nullptr)) {
    return Fail(kInvalid, "not the workspace that was asked for");
  }
  if (int status = Value("fail_launch")) return Fail(status, "the launch was told to fail");
  if (!Value("idle")) {
    Run(job);
    if (size) std::memset(workspace, 0xA5, size);
  }
  std::lock_guard<std::mutex> lock(mutex);
  ++values["launches"];
  return 0;
}

}  // namespace

extern "C" {

Tensor* aclCreateTensor(const int64_t* dims, uint64_t rank, int type, const int64_t* strides,
                        int64_t offset, int format, const int64_t* storage, uint64_t storage_rank,
                        void* data) {
  std::lock_guard<std::mutex> lock(mutex);
  if (int64_t& countdown = values["fail_tensor"]; countdown && !--countdown) {
    Fail(kNull, "the tensor was told to fail");
    return nullptr;
  }
  auto* tensor = new Tensor{Dims(dims, dims + rank),
                            Dims(strides, strides + rank),
                            Dims(storage, storage + storage_rank),
                            type,
                            format,
                            offset,
                            static_cast<uint8_t*>(data)};
  tensors.insert(tensor);
  return tensor;
}

int aclDestroyTensor(const Tensor* tensor) {
  if (!Retire(tensors, tensor)) return kNull;
  delete tensor;
  return 0;
}

int aclDestroyAclOpExecutor(Job* executor) {
  if (!Retire<Job>(executors, executor)) return kNull;
  delete executor;
  return 0;
}

const char* aclGetRecentErrMsg() {
  message_read.swap(message);
  message.clear();
  return message_read.empty() || Value("silent") ? nullptr : message_read.c_str();
}

const char* aclrtGetSocName() { return chip.empty() ? nullptr : chip.c_str(); }

int aclnnDynamicMxQuantGetWorkspaceSize(const Tensor* x, int64_t axis, char* round_mode,
                                        int64_t dst_type, int64_t block, int64_t scale_alg,
                                        const Tensor* y, const Tensor* scale, uint64_t* size,
                                        Job** executor) {
  const Job job{x, y, scale, nullptr, axis, block, dst_type, scale_alg, 0, ""};
  return Plan(job, false, false, round_mode, size, executor);
}

int aclnnDynamicMxQuant(void* workspace, uint64_t size, Job* executor, void*) {
  return Launch(workspace, size, executor);
}

#ifndef NO_V2
int aclnnDynamicMxQuantV2GetWorkspaceSize(const Tensor* x, int64_t axis, char* round_mode,
                                          int64_t dst_type, int64_t block, int64_t scale_alg,
                                          double dst_type_max, const Tensor* y, const Tensor* scale,
                                          uint64_t* size, Job** executor) {
  const Job job{x, y, scale, nullptr, axis, block, dst_type, scale_alg, dst_type_max, ""};
  return Plan(job, false, true, round_mode, size, executor);
}

int aclnnDynamicMxQuantV2(void* workspace, uint64_t size, Job* executor, void*) {
  return Launch(workspace, size, executor);
}
#endif

#ifndef NO_BLOCK_OPERATOR
int aclnnDynamicBlockMxQuantGetWorkspaceSize(const Tensor* x, char* round_mode, int64_t dst_type,
                                             int64_t scale_alg, double dst_type_max,
                                             const Tensor* y, const Tensor* scale1,
                                             const Tensor* scale2, uint64_t* size, Job** executor) {
  const Job job{x, y, scale1, scale2, -1, 32, dst_type, scale_alg, dst_type_max, ""};
  return Plan(job, true, true, round_mode, size, executor);
}

int aclnnDynamicBlockMxQuant(void* workspace, uint64_t size, Job* executor, void*) {
  return Launch(workspace, size, executor);
}
#endif

void DoubleSet(const char* name, int64_t value) {
  std::lock_guard<std::mutex> lock(mutex);
  values[name] = value;
}

int64_t DoubleGet(const char* name) {
  std::lock_guard<std::mutex> lock(mutex);
  if (!std::strcmp(name, "tensors")) return tensors.size();
  return !std::strcmp(name, "executors") ? executors.size() : values[name];
}

void DoubleSetChip(const char* name) { chip = name ? name : ""; }

void DoubleReset() {
  std::lock_guard<std::mutex> lock(mutex);
  values.clear();
  chip = "Ascend950PR_9599";
}

}  // extern "C"
