// In libopapi_nn.so: aclnnQuantMatmulV5 in its MX mode, as CANN 9.1 documents it for rank 2.

#include <algorithm>
#include <cstring>

#include "double.h"

namespace cann_double {
namespace {

// A matrix of `lines`, each of `depth` elements along the summed axis.
struct Operand {
  const Tensor *x, *scale;
  bool summed_last;

  int64_t lines() const { return x->dims[!summed_last]; }
  int64_t depth() const { return x->dims[summed_last]; }

  double Value(int64_t line, int64_t k) const {
    const int64_t at = summed_last ? line * depth() + k : k * lines() + line;
    const int64_t pair =
        summed_last ? line * CeilDiv(depth(), 64) + k / 64 : k / 64 * lines() + line;
    const int exponent = scale->data[2 * pair + k / 32 % 2];
    return exponent == 255 ? NAN : std::ldexp(Element(at), exponent - 127);
  }

  double Element(int64_t at) const {
    if (x->type == kE2M1) {
      const int code = x->data[at / 2] >> (at % 2 * 4) & 15;
      return Magnitude(code & 7, 1, 0) * (code & 8 ? -1 : 1);
    }
    const int code = x->data[at] & 127, sign = x->data[at] & 128 ? -1 : 1;
    if (x->type == kE4M3) return code == 127 ? NAN : sign * Magnitude(code, 3, -6);
    return code > 124 ? NAN : sign * (code == 124 ? INFINITY : Magnitude(code, 2, -14));
  }
};

const char* BrokenRule(const Operand& a, const Operand& b, const Tensor& out) {
  for (const Operand& each : {a, b}) {
    if (each.x->dims.size() != 2) return "rank of x1 or x2";
    if (!IsScale(*each.scale, each.x->dims, each.summed_last, 32))
      return "dtype or shape of a scale";
    if (each.x->type == kE2M1 && each.x->dims[1] % 2) return "FP4 needs an even last axis";
  }
  if (a.depth() != b.depth()) return "K differs";
  if (out.dims != Dims{a.lines(), b.lines()}) return "shape of out";
  if (out.type != kF32 && out.type != kF16 && out.type != kBf16) return "dtype of out";
  const auto is_fp8 = [](const Operand& each) {
    return each.x->type == kE4M3 || each.x->type == kE5M2;
  };
  if (is_fp8(a) && is_fp8(b)) return nullptr;
  if (b.x->type != kE2M1) return "dtypes of x1 and x2";
  if (a.x->type == kE2M1) return a.depth() > 2 ? nullptr : "FP4 needs K > 2";
  if (a.x->type != kE4M3) return "dtypes of x1 and x2";
  const bool is_taken = a.summed_last && b.summed_last && a.depth() % 8 == 0 && out.type != kF32;
  return is_taken ? nullptr : "the flags, K or out of the mixed pair";
}

// Rounds to nearest even in a 16-bit format.
uint16_t Narrow(float value, int mantissa, int emin) {
  const int infinity = 0x7FFF >> mantissa << mantissa, sign = std::signbit(value) << 15;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7FFF : infinity);
  const int exponent = value == 0 ? emin : std::max(std::ilogb(value), emin);
  const int steps = std::nearbyint(std::ldexp(std::abs(double{value}), mantissa - exponent));
  return sign | std::min(((exponent - emin) << mantissa) + steps, infinity);
}

std::vector<double> Values(const Operand& operand) {
  std::vector<double> values;
  for (int64_t line = 0; line < operand.lines(); ++line) {
    for (int64_t k = 0; k < operand.depth(); ++k) values.push_back(operand.Value(line, k));
  }
  return values;
}

void Run(const Operand& a, const Operand& b, const Tensor& out) {
  const std::vector<double> left = Values(a), right = Values(b);
  const int64_t depth = a.depth();
  for (int64_t at = 0; at < a.lines() * b.lines(); ++at) {
    const double *row = &left[at / b.lines() * depth], *column = &right[at % b.lines() * depth];
    double sum = at == 0 ? Value("corrupt") * 1000 : 0;
    for (int64_t k = 0; k < depth; ++k) sum += row[k] * column[k];
    const float single = sum;
    const uint16_t half = out.type == kF16 ? Narrow(single, 10, -14) : Narrow(single, 7, -126);
    if (out.type == kF32) {
      std::memcpy(out.data + 4 * at, &single, 4);
    } else {
      std::memcpy(out.data + 2 * at, &half, 2);
    }
  }
}

using T = const Tensor*;

}  // namespace

extern "C" {

int aclnnQuantMatmulV5GetWorkspaceSize(T x1, T x2, T scale1, T scale2, T y_scale, T offset1,
                                       T offset2, T y_offset, T bias, bool transpose1,
                                       bool transpose2, int64_t group_size, Tensor* out,
                                       uint64_t* size, Executor** planned) {
  const Operand a{x1, scale1, !transpose1}, b{x2, scale2, transpose2};
  // The result is staged, and then copied.
  const uint64_t staged = out ? Product(out->dims, 0, out->dims.size()) * 2 : 0;
  const Executor executor{
      "matmul", {x1, x2, scale1, scale2, out}, kTilingBytes + staged, [=] { Run(a, b, *out); }};
  const auto broken_rule = [&]() -> const char* {
    if (y_scale || offset1 || offset2 || y_offset || bias) return "an argument that must be null";
    return group_size == 4295032864 ? BrokenRule(a, b, *out) : "groupSize";
  };
  return Plan(executor, broken_rule, size, planned);
}
SECOND_PHASE(aclnnQuantMatmulV5)

}  // extern "C"
}  // namespace cann_double
