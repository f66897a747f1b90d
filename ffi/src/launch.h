// The one path from XLA's buffers to a launch of any operator.
#ifndef JAX_MXQUANT_LAUNCH_H_
#define JAX_MXQUANT_LAUNCH_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "cann.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mxquant {

namespace ffi = xla::ffi;

using Bytes = ffi::Buffer<ffi::U8>;

// A buffer, and the type of the elements that it holds.
struct Operand {
  ffi::Span<const int64_t> dims;
  void* data;
  std::optional<aclDataType> type;
};

inline Operand Elements(const Bytes& bytes, int64_t type) {
  return {bytes.dimensions(), bytes.untyped_data(), static_cast<aclDataType>(type)};
}

inline Operand Scales(const Bytes& bytes) { return Elements(bytes, ACL_FLOAT8_E8M0); }

inline Operand Floats(const ffi::AnyBuffer& buffer) {
  Operand operand{buffer.dimensions(), buffer.untyped_data(), std::nullopt};
  if (buffer.element_type() == ffi::F32) operand.type = ACL_FLOAT;
  if (buffer.element_type() == ffi::F16) operand.type = ACL_FLOAT16;
  if (buffer.element_type() == ffi::BF16) operand.type = ACL_BF16;
  return operand;
}

// Turns arguments into those of the C interface, and owns what they point to.
class Arguments {
 public:
  explicit Arguments(const Cann& cann) : cann_(cann) {}

  aclTensor* operator()(const Operand& operand) {
    if (error_.failure()) return nullptr;
    if (!operand.type || operand.dims.size() == 0) {
      error_ = ffi::Error::InvalidArgument(
          "jax_mxquant: an operand must have an axis, and be bytes, float16, bfloat16 or float32");
      return nullptr;
    }
    std::vector<int64_t> dims(operand.dims.begin(), operand.dims.end()), strides(dims.size(), 1);
    // FP4 is described in 4-bit elements.
    if (operand.type == ACL_FLOAT4_E2M1 || operand.type == ACL_FLOAT4_E1M2) dims.back() *= 2;
    for (size_t axis = dims.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * dims[axis];
    aclTensor* tensor =
        cann_.create_tensor(dims.data(), dims.size(), *operand.type, strides.data(), 0,
                            ACL_FORMAT_ND, dims.data(), dims.size(), operand.data);
    if (!tensor) error_ = cann_.Failure("aclCreateTensor", "null");
    tensors_.emplace_back(tensor, cann_.destroy_tensor);
    return tensor;
  }

  // The round mode, which the vendor wants writable and terminated.
  char* operator()(std::string_view text) { return text_.assign(text).data(); }

  template <typename Scalar>
  Scalar operator()(Scalar value) {
    return value;
  }

  const ffi::Error& error() const { return error_; }

 private:
  const Cann& cann_;
  std::vector<std::unique_ptr<const aclTensor, decltype(Cann::destroy_tensor)>> tensors_;
  std::string text_;
  ffi::Error error_;
};

// Both phases of an operator. It returns once the kernel is queued. As a result of the custom call,
// the workspace lives until the stream has used it.
template <typename Op, typename... Given>
ffi::Error Launch(aclrtStream stream, const Bytes& workspace, Op Cann::* member, Given... given) {
  const ffi::ErrorOr<const Cann*> loaded = Cann::Get();
  if (loaded.has_error()) return loaded.error();
  const Cann& cann = **loaded;
  if (ffi::Error error = cann.CheckChip(); error.failure()) return error;

  const Op& op = cann.*member;
  uint64_t size = 0;
  aclOpExecutor* planned = nullptr;
  Arguments convert(cann);
  const std::tuple arguments{convert(given)..., &size, &planned};
  if (convert.error().failure()) return convert.error();
  if (aclnnStatus status = std::apply(op.plan, arguments)) {
    return cann.Failure(std::string(op.name) + "GetWorkspaceSize", status);
  }
  std::unique_ptr<aclOpExecutor, decltype(Cann::destroy_executor)> executor(planned,
                                                                            cann.destroy_executor);
  if (size > workspace.size_bytes()) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      std::string("jax_mxquant: ") + op.name + " asks for a workspace of " +
                          std::to_string(size) + " bytes, and " +
                          std::to_string(workspace.size_bytes()) +
                          " are reserved. Report this with your CANN version, and pass "
                          "backend=\"xla\" to use pure JAX");
  }
  // The second phase frees the executor.
  void* memory = size ? workspace.untyped_data() : nullptr;
  if (aclnnStatus status = op.launch(memory, size, executor.release(), stream)) {
    return cann.Failure(op.name, status);
  }
  return ffi::Error::Success();
}

}  // namespace jax_mxquant

#endif  // JAX_MXQUANT_LAUNCH_H_
