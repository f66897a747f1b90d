// In libopapi_nn.so: the operators that quantize.

#include <algorithm>
#include <cstring>
#include <map>

#include "double.h"

namespace cann_double {
namespace {

struct Job {
  const Tensor *x, *y, *scale1, *scale2;  // scale2 is for tiles only
  int64_t axis, block, dst_type, scale_alg;
  double dst_type_max;
  std::string round_mode;
  bool dual = false;
};

// The first rule of the manuals that the job breaks, or null.
const char* BrokenRule(const Job& job, bool v2) {
  const Tensor& x = *job.x;
  const bool tiles = job.scale2, fp4 = IsFp4(job.dst_type);
  const int64_t rank = x.dims.size();
  if (rank < 1 + (tiles || job.dual) || rank > (tiles ? 3 : 7)) return "rank of x";
  if (job.axis < -rank || job.axis >= rank) return "axis";
  const int64_t axis = (job.axis + rank) % rank;
  if (job.block < 32 || job.block > 1024 || job.block % 32) return "blocksize";
  const bool f32_allowed =
      !tiles && !job.dual && job.block == 32 && x.dims[axis] >= 32 && !Value("beta");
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
  if (!IsScale(*job.scale1, x.dims, axis, job.block)) return "dtype or shape of the scale";
  if (tiles && !IsScale(*job.scale2, x.dims, rank - 2, 32)) return "dtype or shape of scale2";
  return nullptr;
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
  const size_t axis = tiles ? dims.size() - 2 : (job.axis + dims.size()) % dims.size();
  const int64_t outer = Product(dims, 0, axis), rows = dims[axis];
  const int64_t columns = Product(dims, axis + 1, dims.size());
  const int64_t height = job.block, width = tiles ? 32 : 1;
  const int64_t row_pairs = CeilDiv(rows, 2 * height), column_pairs = CeilDiv(columns, 64);
  const Tensor* down = tiles ? job.scale2 : job.scale1;
  const std::vector<double> elements = Elements(job.dst_type);
  const bool flush = Value("flush") && !tiles && !job.dual && job.scale_alg != 1;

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

int PlanJobs(const char* name, std::vector<Job> jobs, bool v2, const char* round_mode,
             uint64_t* size, Executor** planned) {
  Executor executor{name, {}, kTilingBytes, nullptr};
  for (Job& job : jobs) {
    job.round_mode = round_mode ? round_mode : "rint";
    executor.tensors.insert(executor.tensors.end(), {job.x, job.y, job.scale1});
    if (!std::strcmp(name, "tiles")) executor.tensors.push_back(job.scale2);
    if (!std::strcmp(name, "axis") && job.scale1) {
      const Dims& dims = job.scale1->dims;
      executor.workspace += CeilDiv(Product(dims, 0, dims.size()), 512) * 512;
    }
  }
  executor.run = [jobs] { std::for_each(jobs.begin(), jobs.end(), Run); };
  const auto broken_rule = [&]() -> const char* {
    const char* first = BrokenRule(jobs.front(), v2);
    return first ? first : BrokenRule(jobs.back(), v2);
  };
  return Plan(executor, broken_rule, size, planned);
}

using T = const Tensor*;

int PlanDual(bool v2, T x, char* mode, int64_t type, int64_t alg, double max, T y1, T scale1, T y2,
             T scale2, uint64_t* size, Executor** executor) {
  const Job rows{x, y1, scale1, nullptr, -1, 32, type, alg, max, "", true};
  const Job columns{x, y2, scale2, nullptr, -2, 32, type, alg, max, "", true};
  return PlanJobs("dual", {rows, columns}, v2, mode, size, executor);
}

}  // namespace

extern "C" {

int aclnnDynamicBlockMxQuantGetWorkspaceSize(T x, char* mode, int64_t type, int64_t alg, double max,
                                             T y, T scale1, T scale2, uint64_t* size,
                                             Executor** executor) {
  const Job job{x, y, scale1, scale2, -1, 32, type, alg, max, ""};
  return PlanJobs("tiles", {job}, true, mode, size, executor);
}
SECOND_PHASE(aclnnDynamicBlockMxQuant)

int aclnnDynamicMxQuantGetWorkspaceSize(T x, int64_t axis, char* mode, int64_t type, int64_t block,
                                        int64_t alg, T y, T scale, uint64_t* size,
                                        Executor** executor) {
  const Job job{x, y, scale, nullptr, axis, block, type, alg, 0, ""};
  return PlanJobs("axis", {job}, false, mode, size, executor);
}
SECOND_PHASE(aclnnDynamicMxQuant)

int aclnnDynamicMxQuantWithDualAxisGetWorkspaceSize(T x, char* mode, int64_t type, int64_t alg,
                                                    T y1, T scale1, T y2, T scale2, uint64_t* size,
                                                    Executor** executor) {
  return PlanDual(false, x, mode, type, alg, 0, y1, scale1, y2, scale2, size, executor);
}
SECOND_PHASE(aclnnDynamicMxQuantWithDualAxis)

#ifndef NO_V2
int aclnnDynamicMxQuantV2GetWorkspaceSize(T x, int64_t axis, char* mode, int64_t type,
                                          int64_t block, int64_t alg, double max, T y, T scale,
                                          uint64_t* size, Executor** executor) {
  const Job job{x, y, scale, nullptr, axis, block, type, alg, max, ""};
  return PlanJobs("axis", {job}, true, mode, size, executor);
}
SECOND_PHASE(aclnnDynamicMxQuantV2)

int aclnnDynamicMxQuantWithDualAxisV2GetWorkspaceSize(T x, char* mode, int64_t type, int64_t alg,
                                                      double max, T y1, T scale1, T y2, T scale2,
                                                      uint64_t* size, Executor** executor) {
  return PlanDual(true, x, mode, type, alg, max, y1, scale1, y2, scale2, size, executor);
}
SECOND_PHASE(aclnnDynamicMxQuantWithDualAxisV2)
#endif

}  // extern "C"
}  // namespace cann_double
