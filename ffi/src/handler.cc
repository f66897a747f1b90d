// One XLA FFI handler for each of the vendor's operators.
//
// Elements and scales cross as bytes, since a plugin may not know their types. The first result is
// the workspace, and the others are the operator's, in its order.

#include <cstdint>
#include <string_view>
#include <utility>

#include "cann.h"
#include "launch.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mxquant {
namespace {

using Out = ffi::Result<Bytes>;

// 16 bits each for the block's length along M, N and K.
constexpr int64_t kMxGroupSize = int64_t{1} << 32 | 1 << 16 | 32;
constexpr int64_t kAlgorithmOfV2 = 2;

ffi::Error Tiles(aclrtStream stream, Out workspace, ffi::AnyBuffer x, int64_t type,
                 std::string_view mode, int64_t algorithm, double max, Out y, Out scale1,
                 Out scale2) {
  return Launch(stream, *workspace, &Cann::tiles, Floats(x), mode, type, algorithm, max,
                Elements(*y, type), Scales(*scale1), Scales(*scale2));
}

ffi::Error Axis(aclrtStream stream, Out workspace, ffi::AnyBuffer x, int64_t type,
                std::string_view mode, int64_t algorithm, double max, Out y, Out scale,
                int64_t axis, int64_t block_size) {
  const auto launch = [&](auto op, auto... extra) {
    return Launch(stream, *workspace, op, Floats(x), axis, mode, type, block_size, algorithm,
                  extra..., Elements(*y, type), Scales(*scale));
  };
  return algorithm == kAlgorithmOfV2 ? launch(&Cann::axis_v2, max) : launch(&Cann::axis);
}

ffi::Error Dual(aclrtStream stream, Out workspace, ffi::AnyBuffer x, int64_t type,
                std::string_view mode, int64_t algorithm, double max, Out y1, Out scale1, Out y2,
                Out scale2) {
  const auto launch = [&](auto op, auto... extra) {
    return Launch(stream, *workspace, op, Floats(x), mode, type, algorithm, extra...,
                  Elements(*y1, type), Scales(*scale1), Elements(*y2, type), Scales(*scale2));
  };
  return algorithm == kAlgorithmOfV2 ? launch(&Cann::dual_v2, max) : launch(&Cann::dual);
}

ffi::Error Matmul(aclrtStream stream, Out workspace, Bytes x1, Bytes scale1, Bytes x2, Bytes scale2,
                  ffi::Result<ffi::AnyBuffer> out, int64_t type1, int64_t type2, bool transpose1,
                  bool transpose2) {
  constexpr Cann::Tensor kNone = nullptr;
  return Launch(stream, *workspace, &Cann::matmul, Elements(x1, type1), Elements(x2, type2),
                Scales(scale1), Scales(scale2), kNone, kNone, kNone, kNone, kNone, transpose1,
                transpose2, kMxGroupSize, Floats(*out));
}

auto OnStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<aclrtStream>>().Ret<Bytes>(); }

// What all three quantizers start with, up to their first scale.
auto Quantizer() {
  return OnStream()
      .Arg<ffi::AnyBuffer>()
      .Attr<int64_t>("dst_type")
      .Attr<std::string_view>("round_mode")
      .Attr<int64_t>("scale_alg")
      .Attr<double>("dst_type_max")
      .Ret<Bytes>()
      .Ret<Bytes>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_mxquant_aclnnDynamicBlockMxQuant, Tiles,
                              Quantizer().Ret<Bytes>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_mxquant_aclnnDynamicMxQuant, Axis,
                              Quantizer().Attr<int64_t>("axis").Attr<int64_t>("block_size"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_mxquant_aclnnDynamicMxQuantWithDualAxis, Dual,
                              Quantizer().Ret<Bytes>().Ret<Bytes>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_mxquant_aclnnQuantMatmulV5, Matmul,
                              OnStream()
                                  .Arg<Bytes>()
                                  .Arg<Bytes>()
                                  .Arg<Bytes>()
                                  .Arg<Bytes>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("x1_type")
                                  .Attr<int64_t>("x2_type")
                                  .Attr<bool>("transpose_x1")
                                  .Attr<bool>("transpose_x2"));

#pragma GCC visibility pop

}  // namespace jax_mxquant
