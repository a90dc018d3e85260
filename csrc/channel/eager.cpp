// The short way for a small host tensor on an idle channel: one frame, and no Operation.
//
// On the wire it is a message like any other, so each rank chooses its own way. Nothing here waits
// for the mutex, so a caller may keep the GIL, and with that its tensor.

#include <algorithm>

#include "channel/call.h"

namespace shm_tensor {

// Returns the mutex if the channel is idle and open, and otherwise a lock that owns nothing.
Channel::Lock Channel::lock_if_idle() {
  if (!shares_memory_ || in_forked_child()) return {};
  Lock lock = mutex_.try_acquire();
  const bool is_idle = lock && !link_.is_closing && !ending_ && drivers_ == 0 && sleepers_ == 0 &&
                       !sender_.busy() && !link_.backed_up() && link_.discarded.empty();
  return is_idle ? std::move(lock) : Lock();
}

// Takes the releases off the transport. Returns whether another frame is left in `next_frame_`.
bool Channel::peek() {
  while (has_next_frame_ || link_.transport->poll(next_frame_)) {
    has_next_frame_ = !sender_.take_back(next_frame_);
    if (has_next_frame_) return true;
    ++frames_read_;
  }
  return false;
}

bool Channel::send_eagerly(const EagerTensor& tensor) {
  const Lock lock = lock_if_idle();
  return lock && !peek() && sender_.send_eagerly(tensor);
}

Channel::Eager Channel::receive_eagerly(const EagerTensor& out, Clock::time_point wait_began) {
  const Lock lock = lock_if_idle();
  if (!lock || !reader_.is_between_messages() || !receiver_.is_idle(out.tag))
    return Eager::kRefused;
  if (!peek()) return Eager::kNothingYet;
  if (!receiver_.receive_eagerly(next_frame_, out, wait_began)) return Eager::kRefused;
  has_next_frame_ = false;
  ++frames_read_;
  if (link_.backed_up()) hand_over();
  return Eager::kDone;
}

Clock::time_point Channel::spin_for_frame() {
  constexpr auto kLimit = std::chrono::microseconds(20);
  constexpr int kPollsPerLook = 16;
  const Clock::time_point began = Clock::now();
  const Lock lock = lock_if_idle();
  if (!lock || link_.transport->peer_needs_this_core()) return began;
  for (Clock::time_point last = began; last - began < kLimit && !mutex_.is_wanted();) {
    for (int polls = 0; polls < kPollsPerLook; ++polls) {
      if (peek()) return began;
      cpu_relax();
    }
    const Clock::time_point now = Clock::now();
    link_.stats.waited += now - std::exchange(last, now);
  }
  return began;
}

bool Sender::send_eagerly(const EagerTensor& tensor) {
  if (link_.transport->outbox().contains(tensor.data)) return false;  // It may be handed over.
  Frame frame;
  frame.tag = tensor.tag;
  frame.count = tensor.label.bits();
  frame.dtype = tensor.dtype;
  frame.item_bytes = tensor.item_bytes;
  frame.dim_count = tensor.dim_count;
  std::copy_n(tensor.dims, tensor.dim_count, frame.dims);
  frame.data.length = tensor.size;

  const bool is_inline = fits_in_frame(tensor.size);
  std::byte* place = frame.inline_bytes();
  frame.kind = is_inline ? FrameKind::kInline : FrameKind::kBeginBlock;
  if (!is_inline) {
    const auto block = lend(blocks_, tensor.size);
    if (!block) return false;
    frame.data.offset = *block;
    place = link_.transport->outbox().bytes.get() + *block;
  }
  frame.checksum = link_.move_bytes(place, tensor.data, {0, tensor.size}, tensor.size);
  const Clock::time_point now = link_.recorder.now();  // While the stores drain.
  if (!link_.try_post(frame)) {
    if (!is_inline) on_release(frame.data.offset);
    return false;
  }
  if (is_inline) --inline_credits_;
  ++link_.stats.messages_sent;
  link_.stats.bytes_sent += tensor.size;
  link_.stats.copies += tensor.size > 0 ? 1 : 0;
  const Route route = is_inline ? Route::kRing : Route::kBlock;
  link_.recorder.add({tensor, Direction::kSend, route, false, false, ++begun_, now, {}}, tensor,
                     now);
  return true;
}

// Takes only a frame that is beyond doubt. The long way reports what is wrong with any other.
bool Receiver::receive_eagerly(const Frame& frame, const EagerTensor& out,
                               Clock::time_point wait_began) {
  const bool fits = frame.tag == out.tag && frame.placement == Placement::kHost &&
                    frame.dtype == out.dtype && frame.item_bytes == out.item_bytes &&
                    frame.data.length == out.size && frame.dim_count == out.dim_count &&
                    std::equal(out.dims, out.dims + out.dim_count, frame.dims);
  if (!fits) return false;
  const Pool& inbox = link_.transport->inbox();
  const bool is_inline = frame.kind == FrameKind::kInline && out.size <= Frame::kInlineBytes;
  const bool is_block = frame.kind == FrameKind::kBeginBlock &&
                        frame.data.offset % kAlignment == 0 &&
                        Extent{frame.data.offset, footprint(out.size)}.within(0, inbox.pool_bytes);
  if (!is_inline && !is_block) return false;
  const std::byte* const from =
      is_inline ? frame.inline_bytes() : inbox.bytes.get() + frame.data.offset;
  __builtin_prefetch(from);
  const Clock::time_point now = link_.recorder.now();  // While that line is on its way.
  if (link_.move_bytes(out.data, from, {0, out.size}, out.size) != frame.checksum) return false;

  is_inline ? return_credit() : release(frame.data);
  ++link_.stats.messages_received;
  link_.stats.bytes_received += out.size;
  link_.stats.copies += out.size > 0 ? 1 : 0;
  const Route route = is_inline ? Route::kRing : Route::kBlock;
  const Clock::time_point started = wait_began == Clock::time_point() ? now : wait_began;
  link_.recorder.add({out, Direction::kReceive, route, false, false, ++begun_, started, wait_began},
                     out, now);
  return true;
}

}  // namespace shm_tensor
