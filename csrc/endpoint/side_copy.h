#pragma once

#include <c10/core/StreamGuard.h>

#include <memory>
#include <optional>

#include "endpoint/devices.h"
#include "endpoint/janitor.h"

namespace shm_tensor {

// The stream on which a receive was posted, and the work that was queued on it then.
struct Origin {
  explicit Origin(const TorchGpu& gpu)
      : stream(gpu.current_stream()), posted(std::make_shared<cuda::Event>(gpu.gpu, false)) {}

  void record() const { posted->record(stream); }

  cuda::Stream stream;
  std::shared_ptr<cuda::Event> posted;
};

// Runs one receive's GPU copies on a side stream, so that they overlap with the caller's work.
//
// They run after the work that was queued when the receive was posted, and after the last copy with
// the same tag.
class SideCopy {
 public:
  // Makes the side streams current, and orders them after that work. It is safe on any thread, and
  // during another thread's graph capture.
  class Scope {
   public:
    Scope(SideCopy& copy, bool is_awaited) : use_(*copy.path_.gpu) {
      if (!copy.streams_) copy.streams_ = copy.choose_streams(is_awaited);
      on_path_.reset_stream(copy.streams_->on_path);
      on_target_.reset_stream(copy.streams_->on_target);
      cuda::Stream side = copy.target_.current_stream();
      copy.origin_.posted->make_wait(side);
      if (const auto previous = copy.path_.last_copy(copy.tag_)) {
        previous->make_wait(*copy.target_.gpu, side);
      }
    }

   private:
    cuda::Gpu::Use use_;
    c10::OptionalStreamGuard on_path_;
    c10::OptionalStreamGuard on_target_;
  };

  SideCopy(DevicePath& path, const TorchGpu& target, std::int64_t tag, Origin origin)
      : path_(path),
        target_(target),
        tag_(tag),
        origin_(std::move(origin)),
        finished_(std::make_shared<cuda::Event>(target_.gpu, false)) {}

  bool has_begun() const { return streams_.has_value(); }
  // Records the end of the copies. Call it inside a Scope.
  void mark_finished() const {
    finished_->record(target_.current_stream());
    path_.set_last_copy(tag_, finished_);
  }
  bool has_finished() const { return finished_->reached(); }

  void make_current_stream_follow() const { finished_->make_wait(target_.current_stream()); }

  // Makes the stream that posted the receive wait for the copy, when nobody will call wait().
  // Returns null, or the condition for trying again if that stream is capturing.
  Condition make_origin_follow() const {
    Condition is_free = [gpu = target_.gpu, origin = origin_.stream] {
      return !gpu->is_capturing(origin);
    };
    if (!is_free()) return is_free;
    finished_->make_wait(origin_.stream);
    return nullptr;
  }

  // Returns a condition that holds once the copy can be queued with nothing to wait for.
  //
  // Streams may share one hardware queue. A wait there would also hold up the caller's later work,
  // which the peer may be waiting for.
  Condition readiness(const Receive& finished) const {
    std::optional<std::uint64_t> slot;
    if (finished.descriptor.placement == Placement::kDeviceTicket) {
      slot = decode<Ticket>(finished.arrival.payload.get(), finished.arrival.length).slot;
    }
    const cuda::Gpu::Use use(*target_.gpu);
    cuda::Stream side = target_.handle_of(streams_.value_or(choose_streams(false)).on_target);
    return [gpu = target_.gpu, side, posted = origin_.posted, previous = path_.last_copy(tag_),
            link = path_.link().shared_from_this(), slot] {
      try {
        return !gpu->is_capturing(side) && posted->reached() &&
               (!previous || previous->reached()) && (!slot || link->is_written(*slot));
      } catch (const Error&) {
        return true;  // The delivery will report the error.
      }
    };
  }

 private:
  struct Streams {
    c10::Stream on_path;
    c10::Stream on_target;
  };

  Streams choose_streams(bool is_awaited) const {
    const auto waiter = is_awaited ? std::optional(target_.current_stream()) : std::nullopt;
    return {path_.side_stream(waiter), target_.side_stream(waiter)};
  }

  DevicePath& path_;
  const TorchGpu& target_;
  const std::int64_t tag_;
  const Origin origin_;
  std::shared_ptr<cuda::Event> finished_;
  std::optional<Streams> streams_;  // Fixed once anything is queued.
};

}  // namespace shm_tensor
