// The part of CANN's C interface that the handler calls. It is looked up at run time, so building
// needs none of the vendor's headers or libraries.
#ifndef JAX_MXQUANT_CANN_H_
#define JAX_MXQUANT_CANN_H_

#include <cstdint>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jax_mxquant {

struct aclTensor;
struct aclOpExecutor;
using aclrtStream = void*;
using aclnnStatus = int32_t;

enum aclDataType : int {
  ACL_FLOAT = 0,
  ACL_FLOAT16 = 1,
  ACL_BF16 = 27,
  ACL_FLOAT8_E8M0 = 37,
  ACL_FLOAT4_E2M1 = 40,
  ACL_FLOAT4_E1M2 = 41,
};
enum aclFormat : int { ACL_FORMAT_ND = 2 };

// An operator runs in two phases.
template <typename... Arguments>
struct Operator {
  const char* name;
  aclnnStatus (*plan)(Arguments..., uint64_t* workspace_size, aclOpExecutor** executor) = nullptr;
  aclnnStatus (*launch)(void* workspace, uint64_t workspace_size, aclOpExecutor* executor,
                        aclrtStream stream) = nullptr;
};

struct Cann {
  using Tensor = const aclTensor*;

  // x, roundMode, dstType, scaleAlg, dstTypeMax, y, scale1, scale2
  Operator<Tensor, char*, int64_t, int64_t, double, Tensor, Tensor, Tensor> tiles{
      "aclnnDynamicBlockMxQuant"};
  // x, axis, roundMode, dstType, blocksize, scaleAlg, y, mxscale. V2 has dstTypeMax after scaleAlg.
  Operator<Tensor, int64_t, char*, int64_t, int64_t, int64_t, Tensor, Tensor> axis{
      "aclnnDynamicMxQuant"};
  Operator<Tensor, int64_t, char*, int64_t, int64_t, int64_t, double, Tensor, Tensor> axis_v2{
      "aclnnDynamicMxQuantV2"};
  // x, roundMode, dstType, scaleAlg, y1, mxscale1, y2, mxscale2. V2 likewise.
  Operator<Tensor, char*, int64_t, int64_t, Tensor, Tensor, Tensor, Tensor> dual{
      "aclnnDynamicMxQuantWithDualAxis"};
  Operator<Tensor, char*, int64_t, int64_t, double, Tensor, Tensor, Tensor, Tensor> dual_v2{
      "aclnnDynamicMxQuantWithDualAxisV2"};
  // x1, x2, x1Scale, x2Scale, yScale, x1Offset, x2Offset, yOffset, bias, transposeX1, transposeX2,
  // groupSize, out
  Operator<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool, bool,
           int64_t, aclTensor*>
      matmul{"aclnnQuantMatmulV5"};

  aclTensor* (*create_tensor)(const int64_t* view_dims, uint64_t view_rank, aclDataType type,
                              const int64_t* strides, int64_t offset, aclFormat format,
                              const int64_t* storage_dims, uint64_t storage_rank, void* data);
  aclnnStatus (*destroy_tensor)(const aclTensor* tensor);
  aclnnStatus (*destroy_executor)(aclOpExecutor* executor);
  const char* (*recent_error_message)();
  const char* (*soc_name)();

  // Loads the libraries on first use. After a failure, the next call tries again.
  static xla::ffi::ErrorOr<const Cann*> Get();

  xla::ffi::Error CheckChip() const;

  // The error for a call that has just failed on this thread, with the vendor's message.
  xla::ffi::Error Failure(const std::string& call, const std::string& outcome,
                          xla::ffi::ErrorCode code = xla::ffi::ErrorCode::kInternal) const;
  xla::ffi::Error Failure(const std::string& call, aclnnStatus status) const;
};

}  // namespace jax_mxquant

#endif  // JAX_MXQUANT_CANN_H_
