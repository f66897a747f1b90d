// libacl_rt.so: the chip, contexts and streams, error messages, and the double's own controls.

#include <map>
#include <mutex>

#include "double.h"

namespace cann_double {
namespace {

std::mutex mutex;
std::map<std::string, int64_t> values;
std::string chip = "Ascend950PR_9599";
int the_stream, its_context, another_context;
thread_local const int* current_context;
thread_local std::string message, message_read;

}  // namespace

int64_t Add(const char* name, int64_t amount) {
  std::lock_guard<std::mutex> lock(mutex);
  return values[name] += amount;
}

int64_t Value(const char* name) { return Add(name, 0); }

int Fail(int status, const std::string& why) {
  message = "EZ1001: " + why;
  return status;
}

bool IsA950() { return chip.rfind("Ascend950", 0) == 0; }

int CheckStream(void* stream) {
  if (stream != &the_stream) {
    Add("misuses", 1);
    return Fail(kInvalid, "not the plugin's stream");
  }
  if (!current_context) return Fail(107002, "no context");
  return current_context == &its_context ? 0 : Fail(107003, "a foreign context");
}

extern "C" {

const char* aclGetRecentErrMsg() {
  message_read.swap(message);
  message.clear();
  return message_read.empty() || Value("silent") ? nullptr : message_read.c_str();
}

const char* aclrtGetSocName() {
  if (!chip.empty()) return chip.c_str();
  Fail(kRuntime, "the query failed");
  return nullptr;
}

// For the plugin: makes a context current on this thread, and gives the stream.
void* DoubleEnter() {
  const int* contexts[] = {&its_context, nullptr, &another_context};
  current_context = contexts[Value("context")];
  return &the_stream;
}

void DoubleLeave() { current_context = nullptr; }

void DoubleSet(const char* name, int64_t value) { Add(name, value - Value(name)); }

int64_t DoubleGet(const char* name) { return Value(name); }

void DoubleSetChip(const char* name) { chip = name ? name : ""; }

void DoubleReset() {
  std::lock_guard<std::mutex> lock(mutex);
  values = {{"tensors", values["tensors"]}, {"executors", values["executors"]}};
  chip = "Ascend950PR_9599";
}

}  // extern "C"
}  // namespace cann_double
