#pragma once

#include <c10/core/StreamGuard.h>

#include <memory>

#include "binding/devices.h"
#include "binding/janitor.h"

namespace shm_tensor::binding {

// Runs one receive's copies on a stream of our own, so that they overlap with the caller's work.
// They follow what was queued when the receive was posted. The GIL guards it.
class SideCopy {
 public:
  // Makes the side streams current, on any thread and during any other thread's graph capture.
  class Scope {
   public:
    explicit Scope(const SideCopy& copy)
        : use_(*copy.path_.gpu),
          on_path_(copy.path_.side_stream),
          on_target_(copy.target_.side_stream) {
      copy.posted_->make_wait(copy.side_);
    }

   private:
    cuda::Gpu::Use use_;
    c10::StreamGuard on_path_;
    c10::StreamGuard on_target_;
  };

  SideCopy(DevicePath& path, at::Device target)
      : path_(path),
        target_(path.on(target)),
        origin_(target_.current_stream()),
        posted_(std::make_shared<cuda::Event>(target_.gpu, false)),
        finished_(target_.gpu, false) {
    const c10::StreamGuard on_side(target_.side_stream);
    side_ = target_.current_stream();
  }

  void follow_caller() const { posted_->record(origin_); }
  void mark_finished() const { finished_.record(side_); }
  bool has_finished() const { return finished_.reached(); }

  void make_current_stream_follow() const { finished_.make_wait(target_.current_stream()); }
  // For a receive that nobody will wait for.
  void make_origin_follow() const {
    if (!target_.gpu->is_capturing(origin_)) finished_.make_wait(origin_);
  }

  // Says when the copy can be queued with nothing to wait for. In a hardware queue that all streams
  // share, a wait would hold up the caller's later work too, which the peer may be waiting for.
  Condition readiness(const Receive& finished) const {
    std::optional<std::uint64_t> slot;
    if (finished.descriptor.placement == Placement::kDeviceTicket) {
      slot = decode<Ticket>(finished.arrival.payload.get(), finished.arrival.length).slot;
    }
    return [gpu = target_.gpu, side = side_, posted = posted_, link = path_.link, slot] {
      try {
        return !gpu->is_capturing(side) && posted->reached() && (!slot || link->is_written(*slot));
      } catch (const Error&) {
        return true;  // The delivery says what is wrong.
      }
    };
  }

 private:
  const DevicePath& path_;
  const TorchGpu& target_;
  cuda::Stream origin_;
  cuda::Stream side_ = nullptr;
  std::shared_ptr<cuda::Event> posted_;
  cuda::Event finished_;
};

}  // namespace shm_tensor::binding
