// Runs aclnnDynamicBlockMxQuant or aclnnDynamicMxQuant on XLA's buffers and stream.
//
// The results are bytes: the elements, the workspace, and then one scale for blocks along an axis
// or two for tiles. As a result of the call, the workspace lives until the stream has used it.

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cann.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mxquant {
namespace {

namespace ffi = xla::ffi;

using Bytes = ffi::Buffer<ffi::U8>;
using Tensor = std::unique_ptr<const aclTensor, decltype(Cann::destroy_tensor)>;
using Executor = std::unique_ptr<aclOpExecutor, decltype(Cann::destroy_executor)>;

// A contiguous tensor. For FP4, `dims` counts 4-bit elements.
Tensor Describe(const Cann& cann, ffi::Span<const int64_t> dims, aclDataType type, void* data) {
  std::vector<int64_t> strides(dims.size(), 1);
  for (size_t axis = dims.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * dims[axis];
  return Tensor(cann.create_tensor(dims.begin(), dims.size(), type, strides.data(), 0,
                                   ACL_FORMAT_ND, dims.begin(), dims.size(), data),
                cann.destroy_tensor);
}

ffi::ErrorOr<aclDataType> InputType(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return ACL_FLOAT;
    case ffi::F16:
      return ACL_FLOAT16;
    case ffi::BF16:
      return ACL_BF16;
    default:
      return ffi::Unexpected(
          ffi::Error::InvalidArgument("jax_mxquant: x must be float16, bfloat16 or float32"));
  }
}

// Both phases of an operator. It returns once the kernel is queued.
template <typename Op, typename... Arguments>
ffi::Error Launch(const Cann& cann, aclrtStream stream, const Bytes& workspace, const Op& op,
                  Arguments... arguments) {
  if (!op.present()) {
    return Unavailable(std::string("this CANN has no ") + op.name + ". Upgrade to CANN " +
                       op.first_version + " or newer");
  }
  uint64_t size = 0;
  aclOpExecutor* planned = nullptr;
  if (aclnnStatus status = op.plan(arguments..., &size, &planned)) {
    return cann.Failure(std::string(op.name) + "GetWorkspaceSize", status);
  }
  Executor executor(planned, cann.destroy_executor);
  if (size > workspace.size_bytes()) {
    return Unavailable(std::string(op.name) + " asks for a workspace of " + std::to_string(size) +
                       " bytes, and " + std::to_string(workspace.size_bytes()) +
                       " are reserved. Report this with your CANN version");
  }
  // The second phase frees the executor.
  void* memory = size ? workspace.untyped_data() : nullptr;
  if (aclnnStatus status = op.launch(memory, size, executor.release(), stream)) {
    return cann.Failure(op.name, status);
  }
  return ffi::Error::Success();
}

ffi::Error Quantize(aclrtStream stream, ffi::AnyBuffer x, ffi::Result<Bytes> y,
                    ffi::Result<Bytes> workspace, ffi::RemainingRets scales,
                    std::string_view operation, int64_t axis, int64_t block_size, int64_t dst_type,
                    std::string_view round_mode, int64_t scale_alg, double dst_type_max) {
  const ffi::ErrorOr<const Cann*> loaded = Cann::Get();
  if (loaded.has_error()) return loaded.error();
  const Cann& cann = **loaded;
  if (ffi::Error error = cann.CheckChip(); error.failure()) return error;

  const ffi::ErrorOr<aclDataType> x_type = InputType(x.element_type());
  if (x_type.has_error()) return x_type.error();
  // float32 input arrived in the same release as V2.
  if (*x_type == ACL_FLOAT && !cann.axis_v2.present()) {
    return Unavailable("this CANN takes no float32 input. Upgrade to CANN 9.1 or newer");
  }
  const bool tiles = operation == "dynamic_block_mx_quant";
  if (!tiles && operation != "dynamic_mx_quant") {
    return ffi::Error::InvalidArgument("jax_mxquant: this handler has no " +
                                       std::string(operation));
  }
  // y is described with x's shape, so that has to be what its bytes hold.
  const auto y_type = static_cast<aclDataType>(dst_type);
  const size_t per_byte = y_type == ACL_FLOAT4_E2M1 || y_type == ACL_FLOAT4_E1M2 ? 2 : 1;
  if (y->size_bytes() * per_byte != x.element_count() || scales.size() != (tiles ? 2 : 1)) {
    return ffi::Error::InvalidArgument("jax_mxquant: the results of this call do not fit x");
  }

  std::vector<Tensor> tensors;
  tensors.push_back(Describe(cann, x.dimensions(), *x_type, x.untyped_data()));
  tensors.push_back(Describe(cann, x.dimensions(), y_type, y->untyped_data()));
  for (size_t i = 0; i < scales.size(); ++i) {
    ffi::ErrorOr<ffi::Result<Bytes>> result = scales.get<Bytes>(i);
    if (result.has_error()) return result.error();
    const Bytes& scale = **result;
    tensors.push_back(Describe(cann, scale.dimensions(), ACL_FLOAT8_E8M0, scale.untyped_data()));
  }
  for (const Tensor& tensor : tensors) {
    if (!tensor) return cann.Failure("aclCreateTensor", "null");
  }

  const aclTensor *in = tensors[0].get(), *out = tensors[1].get(), *scale = tensors[2].get();
  std::string mode(round_mode);  // The vendor wants it writable and terminated.
  if (tiles) {
    return Launch(cann, stream, *workspace, cann.tiles, in, mode.data(), dst_type, scale_alg,
                  dst_type_max, out, scale, tensors[3].get());
  }
  if (scale_alg == 2) {
    return Launch(cann, stream, *workspace, cann.axis_v2, in, axis, mode.data(), dst_type,
                  block_size, scale_alg, dst_type_max, out, scale);
  }
  return Launch(cann, stream, *workspace, cann.axis, in, axis, mode.data(), dst_type, block_size,
                scale_alg, out, scale);
}

template <typename Binding>
auto WithOperands(Binding binding) {
  return std::move(binding)
      .template Arg<ffi::AnyBuffer>()
      .template Ret<Bytes>()
      .template Ret<Bytes>()
      .RemainingRets()
      .template Attr<std::string_view>("operation")
      .template Attr<int64_t>("axis")
      .template Attr<int64_t>("block_size")
      .template Attr<int64_t>("dst_type")
      .template Attr<std::string_view>("round_mode")
      .template Attr<int64_t>("scale_alg")
      .template Attr<double>("dst_type_max");
}

constexpr auto kWithoutStream = [](auto... operands) { return Quantize(nullptr, operands...); };

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    MxQuantOnStream, Quantize,
    WithOperands(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<aclrtStream>>()));

// XLA's CPU backend has no stream to bind. Only tests register this one.
XLA_FFI_DEFINE_HANDLER_SYMBOL(MxQuantOnHost, kWithoutStream, WithOperands(ffi::Ffi::Bind()));

#pragma GCC visibility pop

}  // namespace jax_mxquant
