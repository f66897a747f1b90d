#include "cann.h"

#include <dlfcn.h>

#include <cstdlib>
#include <initializer_list>
#include <memory>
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

  // Opens the first of a library's names that is found. The loader path comes first, since it
  // gives the copy that the PJRT plugin has initialised.
  void Open(std::initializer_list<const char*> names) {
    std::vector<std::string> folders = {""};
    if (const char* home = std::getenv("ASCEND_HOME_PATH")) {
      folders.push_back(std::string(home) + "/lib64/");
    }
    std::string attempts;
    for (const std::string& folder : folders) {
      for (const char* name : names) {
        if (void* library = dlopen((folder + name).c_str(), RTLD_LAZY | RTLD_LOCAL)) {
          libraries_.push_back(library);
          return;
        }
        attempts += std::string(attempts.empty() ? "" : "; ") + dlerror();
      }
    }
    Miss(std::string("CANN's ") + *names.begin() + " was not found (" + attempts +
         "). Install CANN and source its set_env.sh, or set ASCEND_HOME_PATH");
  }

  template <typename Function>
  void Find(const std::string& name, Function*& function) {
    function = nullptr;
    for (void* library : libraries_) {
      if (!function) function = reinterpret_cast<Function*>(dlsym(library, name.c_str()));
    }
  }

  template <typename... Arguments>
  void Find(Operator<Arguments...>& op) {
    Find(std::string(op.name) + "GetWorkspaceSize", op.plan);
    Find(op.name, op.launch);
  }

  template <typename Function>
  void Require(const std::string& name, Function*& function) {
    Find(name, function);
    if (!function) Miss("this CANN has no " + name + ". Upgrade to CANN 9.1 or newer");
  }

  const std::optional<std::string>& problem() const { return problem_; }

 private:
  void Miss(const std::string& problem) {
    if (!problem_) problem_ = problem;
  }

  std::vector<void*> libraries_;
  std::optional<std::string> problem_;
};

const char* StatusName(aclnnStatus status) {
  switch (status) {
    case 161001:
      return "ACLNN_ERR_PARAM_NULLPTR: a null argument";
    case 161002:
      return "ACLNN_ERR_PARAM_INVALID: an invalid argument";
    case 361001:
      return "ACLNN_ERR_RUNTIME_ERROR: a runtime error, or the wrong chip";
    case 561001:
      return "ACLNN_ERR_INNER_INFERSHAPE_ERROR: shape inference failed";
    case 561002:
      return "ACLNN_ERR_INNER_TILING_ERROR: tiling failed, often on a shape or an option";
    case 561003:
      return "ACLNN_ERR_INNER_FIND_KERNEL_ERROR: no kernel; install CANN's operator package";
    case 561107:
      return "ACLNN_ERR_INNER_OPP_PATH_NOT_FOUND: no operator path; source CANN's set_env.sh";
    case 561112:
      return "ACLNN_ERR_INNER_OPP_KERNEL_PKG_NOT_FOUND: install CANN's operator package";
    default:
      return "an unknown status";
  }
}

}  // namespace

ffi::Error Unavailable(const std::string& problem) {
  return ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                    "jax_mxquant: " + problem + ", or pass backend=\"xla\" to use pure JAX.");
}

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
  loader.Find(cann.tiles);
  loader.Find(cann.axis);
  loader.Find(cann.axis_v2);
  loader.Require("aclCreateTensor", cann.create_tensor);
  loader.Require("aclDestroyTensor", cann.destroy_tensor);
  loader.Require("aclDestroyAclOpExecutor", cann.destroy_executor);
  loader.Require("aclGetRecentErrMsg", cann.recent_error_message);
  loader.Require("aclrtGetSocName", cann.soc_name);
  if (loader.problem()) return ffi::Unexpected(Unavailable(*loader.problem()));
  loaded = cann;
  return &*loaded;
}

ffi::Error Cann::CheckChip() const {
  const char* name = soc_name();
  const std::string_view chip = name ? name : "unknown";
  // The second is what CANN 8.5 calls a 950.
  for (std::string_view prefix : {"Ascend950", "Ascend910_95"}) {
    if (chip.substr(0, prefix.size()) == prefix) return ffi::Error::Success();
  }
  return Unavailable("this chip is " + std::string(chip) +
                     ", which has no MX operators. Run on an Ascend 950PR or 950DT");
}

ffi::Error Cann::Failure(const std::string& call, const std::string& outcome) const {
  const char* message = recent_error_message();
  return ffi::Error::Internal("jax_mxquant: " + call + " returned " + outcome +
                              ". CANN says: " + (message ? message : "(nothing)"));
}

ffi::Error Cann::Failure(const std::string& call, aclnnStatus status) const {
  return Failure(call, std::to_string(status) + " (" + StatusName(status) + ")");
}

}  // namespace jax_mxquant
