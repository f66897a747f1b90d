#include "cann.h"

#include <dlfcn.h>

#include <initializer_list>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

namespace jax_mxquant {
namespace {

namespace ffi = xla::ffi;

// Collects symbols, and remembers the first thing that is missing.
class Loader {
 public:
  ~Loader() {
    if (!problem_) return;  // The symbols are used until the process ends.
    for (void* library : libraries_) dlclose(library);
  }

  // Opens the first of a library's names that is on the loader path. They need each other, and
  // have no path of their own, so to open one from a folder would not help.
  void Open(std::initializer_list<const char*> names) {
    std::string attempts;
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_LAZY | RTLD_LOCAL)) {
        libraries_.push_back(library);
        return;
      }
      attempts += std::string(attempts.empty() ? "" : "; ") + dlerror();
    }
    Miss(std::string("CANN's ") + *names.begin() + " was not found (" + attempts +
         "). Install CANN 9.1.0 or newer, and source its set_env.sh");
  }

  template <typename Function>
  void Require(const std::string& name, Function*& function) {
    function = nullptr;
    for (void* library : libraries_) {
      if (!function) function = reinterpret_cast<Function*>(dlsym(library, name.c_str()));
    }
    if (!function) Miss("this CANN has no " + name + ". Upgrade to CANN 9.1.0 or newer");
  }

  template <typename... Arguments>
  void Require(Operator<Arguments...>& op) {
    Require(op.name, op.launch);
    Require(std::string(op.name) + "GetWorkspaceSize", op.plan);
  }

  const std::optional<std::string>& problem() const { return problem_; }

 private:
  void Miss(const std::string& problem) {
    if (!problem_) problem_ = problem;
  }

  std::vector<void*> libraries_;
  std::optional<std::string> problem_;
};

// jax_mxquant warns of an error with this code, which says that installing something would help.
constexpr ffi::ErrorCode kNotInstalled = ffi::ErrorCode::kFailedPrecondition;

struct Status {
  aclnnStatus number;
  const char* name;
  ffi::ErrorCode code = ffi::ErrorCode::kInternal;
};

constexpr Status kStatuses[] = {
    {107002, "ACL_ERROR_RT_CONTEXT_NULL: no context is current on this thread"},
    {107003, "ACL_ERROR_RT_STREAM_CONTEXT: the stream is not of the current context"},
    {161001, "ACLNN_ERR_PARAM_NULLPTR: a null argument"},
    {161002, "ACLNN_ERR_PARAM_INVALID: an invalid argument"},
    {361001, "ACLNN_ERR_RUNTIME_ERROR: a runtime error, or the wrong chip"},
    {561000, "ACLNN_ERR_INNER: an internal error"},
    {561001, "ACLNN_ERR_INNER_INFERSHAPE_ERROR: shape inference failed"},
    {561002, "ACLNN_ERR_INNER_TILING_ERROR: tiling failed, often on a shape or an option"},
    {561003, "ACLNN_ERR_INNER_FIND_KERNEL_ERROR: no kernel; install CANN's operator package",
     kNotInstalled},
    {561103, "ACLNN_ERR_INNER_NULLPTR: an internal step gave no result"},
    {561107, "ACLNN_ERR_INNER_OPP_PATH_NOT_FOUND: no operator path; source CANN's set_env.sh",
     kNotInstalled},
    {561112, "ACLNN_ERR_INNER_OPP_KERNEL_PKG_NOT_FOUND: install CANN's operator package",
     kNotInstalled},
};

}  // namespace

ffi::ErrorOr<const Cann*> Cann::Get() {
  static std::mutex mutex;
  static std::optional<Cann> loaded;
  std::lock_guard<std::mutex> lock(mutex);
  if (loaded) return &*loaded;

  Loader loader;
  loader.Open({"libopapi_nn.so", "libopapi.so"});
  loader.Open({"libnnopbase.so"});
  loader.Open({"libacl_rt.so", "libascendcl.so"});
  Cann cann{};
  loader.Require(cann.tiles);
  loader.Require(cann.axis);
  loader.Require(cann.axis_v2);
  loader.Require(cann.dual);
  loader.Require(cann.dual_v2);
  loader.Require(cann.matmul);
  loader.Require("aclCreateTensor", cann.create_tensor);
  loader.Require("aclDestroyTensor", cann.destroy_tensor);
  loader.Require("aclDestroyAclOpExecutor", cann.destroy_executor);
  loader.Require("aclGetRecentErrMsg", cann.recent_error_message);
  loader.Require("aclrtGetSocName", cann.soc_name);
  if (loader.problem())
    return ffi::Unexpected(ffi::Error(kNotInstalled, "jax_mxquant: " + *loader.problem()));
  loaded = cann;
  return &*loaded;
}

ffi::Error Cann::CheckChip() const {
  const char* name = soc_name();
  if (!name) return Failure("aclrtGetSocName, which asks for the chip's name,", "null");
  if (std::string_view(name).rfind("Ascend950", 0) == 0) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kUnimplemented,
                    std::string("jax_mxquant: this chip is ") + name +
                        ", and only an Ascend 950PR or 950DT has the MX operators");
}

ffi::Error Cann::Failure(const std::string& call, const std::string& outcome,
                         ffi::ErrorCode code) const {
  const char* message = recent_error_message();
  return ffi::Error(code, "jax_mxquant: " + call + " returned " + outcome +
                              ". CANN says: " + (message ? message : "(nothing)"));
}

ffi::Error Cann::Failure(const std::string& call, aclnnStatus status) const {
  Status known{status, "an unknown status"};
  for (const Status& each : kStatuses) {
    if (each.number == status) known = each;
  }
  return Failure(call, std::to_string(status) + " (" + known.name + ")", known.code);
}

}  // namespace jax_mxquant
