#pragma once

#include <ATen/record_function.h>

#include <memory>
#include <string>

#include "channel/operation.h"

namespace shm_tensor {

// Whether a profiler, or another observer of record_function, watches this thread.
inline bool is_profiling() { return at::hasCallbacks(); }

// A range in torch.profiler that lasts as long as this object. With no profiler it tests a flag.
//
// Its name is like "shm_tensor::recv peer=1 tag=6 bytes=4096 (forward microbatch 3)". The details
// are in the name, because a profiler shows arguments only with record_shapes=True.
class ProfiledRange {
 public:
  static constexpr std::int64_t kAnyPeer = -1;

  ProfiledRange(const char* action, std::int64_t peer, const Subject& subject,
                const Descriptor* tensor) {
    if (is_profiling()) open(action, peer, subject, tensor);
  }

 private:
  [[gnu::cold, gnu::noinline]] void open(const std::string& action, std::int64_t peer,
                                         const Subject& subject, const Descriptor* tensor) {
    range_ = std::make_unique<at::RecordFunction>(at::RecordScope::USER_SCOPE);
    if (!range_->isActive()) return;
    range_->before("shm_tensor::" + action +
                   " peer=" + (peer == kAnyPeer ? "any" : std::to_string(peer)) +
                   " tag=" + std::to_string(subject.tag) +
                   (tensor != nullptr ? " bytes=" + std::to_string(tensor->tensor_bytes()) : "") +
                   (subject.label ? " (" + subject.label.text() + ")" : ""));
  }

  std::unique_ptr<at::RecordFunction> range_;
};

}  // namespace shm_tensor
