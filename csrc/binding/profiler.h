#pragma once

#include <ATen/record_function.h>

#include <memory>
#include <string>

#include "channel/operation.h"

// Ranges in torch.profiler.
namespace shm_tensor::binding {

// Whether a profiler, or another observer of record_function, watches this thread.
inline bool is_profiling() { return at::hasCallbacks(); }

// Returns a name such as "shm_tensor::recv peer=1 tag=6 bytes=4096 (forward microbatch 3)". `bytes`
// is -1 if unknown.
//
// The details are in the name, because a profiler shows arguments only with record_shapes=True.
inline std::string range_name(const std::string& action, const std::string& peer,
                              const Subject& subject, std::int64_t bytes) {
  return "shm_tensor::" + action + " peer=" + peer + " tag=" + std::to_string(subject.tag) +
         (bytes >= 0 ? " bytes=" + std::to_string(bytes) : "") +
         (subject.label ? " (" + subject.label.text() + ")" : "");
}

// A range that lasts as long as this object. With no profiler it only tests a flag.
class ProfiledRange {
 public:
  ProfiledRange(const char* action, std::int64_t peer, const Subject& subject,
                const Descriptor* tensor) {
    if (is_profiling()) open(action, peer, subject, tensor);
  }

 private:
  [[gnu::cold, gnu::noinline]] void open(const char* action, std::int64_t peer,
                                         const Subject& subject, const Descriptor* tensor) {
    range_ = std::make_unique<at::RecordFunction>(at::RecordScope::USER_SCOPE);
    if (!range_->isActive()) return;
    const auto bytes = tensor != nullptr ? static_cast<std::int64_t>(tensor->tensor_bytes()) : -1;
    range_->before(range_name(action, std::to_string(peer), subject, bytes));
  }

  std::unique_ptr<at::RecordFunction> range_;
};

}  // namespace shm_tensor::binding
