// The short way for a small host tensor on an idle channel: no Operation, and no allocation.
//
// On the wire it is a message like any other, so each rank chooses its own way. Nothing here waits
// for the mutex, so a caller may keep the GIL, and with that its tensor.

#include <algorithm>

#include "channel/call.h"

namespace shm_tensor {
namespace {

// Returns where the bytes are, if the frame begins a message that is beyond doubt the one for
// `out`. The long way reports what is wrong with any other.
const std::byte* find_bytes(const Frame& frame, const EagerTensor& out, const Pool& inbox) {
  const bool fits = frame.tag == out.tag && frame.placement == Placement::kHost &&
                    frame.dtype == out.dtype && frame.item_bytes == out.item_bytes &&
                    frame.data.length <= out.size && frame.dim_count == out.dim_count &&
                    std::equal(out.dims, out.dims + out.dim_count, frame.dims);
  if (!fits) return nullptr;
  if (frame.kind == FrameKind::kInline) {
    const bool is_whole = frame.data.length == out.size && out.size <= Frame::kInlineBytes;
    return is_whole ? frame.inline_bytes() : nullptr;
  }
  const bool is_block = frame.kind == FrameKind::kBeginBlock &&
                        frame.data.offset % kAlignment == 0 &&
                        Extent{frame.data.offset, footprint(out.size)}.within(0, inbox.pool_bytes);
  return is_block ? inbox.bytes.get() + frame.data.offset : nullptr;
}

}  // namespace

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
  if (!lock || !reader_.is_between_messages() || !receiver_.is_idle(out.tag)) {
    return Eager::kRefused;
  }
  if (!peek()) return Eager::kNothingYet;
  const std::byte* const source = find_bytes(next_frame_, out, link_.transport->inbox());
  if (source == nullptr) return Eager::kRefused;
  constexpr std::size_t kHeadStart = 512;
  for (std::size_t at = 0; at < std::min(out.size, kHeadStart); at += kAlignment) {
    __builtin_prefetch(source + at);
  }
  Clock::time_point now = link_.recorder.now();  // While those lines are on their way.
  const Clock::time_point started = wait_began == Clock::time_point() ? now : wait_began;

  std::uint64_t checksum = 0;
  for (std::size_t copied = 0;;) {
    const Extent part{copied, next_frame_.data.length - copied};
    checksum += link_.move_bytes(out.data + copied, source + copied, part, out.size);
    copied += part.length;
    if (copied == out.size) break;
    if (!join_next_chunk(out.size)) return Eager::kRefused;
    if (next_frame_.data.length == out.size) now = link_.recorder.now();
  }
  if (checksum != next_frame_.checksum) return Eager::kRefused;

  has_next_frame_ = false;
  ++frames_read_;
  const auto [route, number] = receiver_.settle_eagerly(next_frame_);
  link_.recorder.add({out, Direction::kReceive, route, false, false, number, started, wait_began},
                     out, now);
  if (link_.backed_up()) hand_over();
  return Eager::kDone;
}

// Waits a moment for a block's next chunk, and adds it to the block's first frame, which is
// `next_frame_`. So the long way can take over at any point, as if more had come in that frame.
bool Channel::join_next_chunk(std::size_t size) {
  Transport& transport = *link_.transport;
  const auto has_frame = [&] { return transport.next_kind() != FrameKind{}; };
  if (!has_frame() && !spin_until(has_frame, Clock::now())) return false;
  Frame chunk;
  if (transport.next_kind() != FrameKind::kData || !transport.poll(chunk)) return false;
  ++frames_read_;
  Extent& whole = next_frame_.data;
  const bool follows = chunk.data.offset == whole.offset + whole.length && chunk.data.length > 0 &&
                       chunk.data.length <= size - whole.length && whole.length % kAlignment == 0;
  if (!follows) next_frame_.kind = {};  // For the long way to report.
  whole.length += chunk.data.length;
  next_frame_.checksum = chunk.checksum;
  return follows;
}

Clock::time_point Channel::spin_for_frame() {
  const Clock::time_point began = Clock::now();
  if (const Lock lock = lock_if_idle()) spin_until([this] { return peek(); }, began);
  return began;
}

// Spins under the mutex, for as long as that is cheaper than the long way and nobody else wants it.
template <typename Condition>
bool Channel::spin_until(const Condition& condition, Clock::time_point began) {
  constexpr auto kLimit = std::chrono::microseconds(20);
  constexpr int kPollsPerLook = 16;
  if (link_.transport->peer_needs_this_core()) return false;
  for (Clock::time_point last = began; last - began < kLimit && !mutex_.is_wanted();) {
    for (int polls = 0; polls < kPollsPerLook; ++polls) {
      if (condition()) return true;
      cpu_relax();
    }
    const Clock::time_point now = Clock::now();
    link_.stats.waited += now - std::exchange(last, now);
  }
  return false;
}

bool Sender::send_eagerly(const EagerTensor& tensor) {
  const Pool& outbox = link_.transport->outbox();
  const std::size_t chunk = chunk_length(tensor.size);
  // A tensor in the pool may be one to hand over.
  if (outbox.contains(tensor.data) || !link_.transport->has_room(tensor.size / chunk + 1)) {
    return false;
  }
  const bool is_inline = fits_in_frame(tensor.size);
  const auto block = is_inline ? std::optional<std::uint64_t>(0) : lend(blocks_, tensor.size);
  if (!block) return false;
  if (is_inline) --inline_credits_;

  Frame frame;
  frame.kind = is_inline ? FrameKind::kInline : FrameKind::kBeginBlock;
  frame.tag = tensor.tag;
  frame.count = tensor.label.bits();
  frame.dtype = tensor.dtype;
  frame.item_bytes = tensor.item_bytes;
  frame.dim_count = tensor.dim_count;
  std::copy_n(tensor.dims, tensor.dim_count, frame.dims);
  std::byte* const place = is_inline ? frame.inline_bytes() : outbox.bytes.get() + *block;
  // A peer that spins should not wait for our clock, but one that is woken may take our core.
  Clock::time_point now =
      link_.transport->peer_is_asleep() ? link_.recorder.now() : Clock::time_point();
  for (std::size_t sent = 0; sent < tensor.size; sent += chunk) {
    const Extent part{sent, std::min(chunk, tensor.size - sent)};
    frame.data = {*block + sent, part.length};
    frame.checksum += link_.move_bytes(place + sent, tensor.data + sent, part, tensor.size);
    link_.post(frame);
    if (now == Clock::time_point()) now = link_.recorder.now();
    frame.kind = FrameKind::kData;
    frame.dim_count = 0;
  }

  ++link_.stats.messages_sent;
  link_.stats.bytes_sent += tensor.size;
  ++link_.stats.copies;
  const Route route = is_inline ? Route::kRing : Route::kBlock;
  link_.recorder.add({tensor, Direction::kSend, route, false, false, ++begun_, now, {}}, tensor,
                     tensor.size > chunk ? link_.recorder.now() : now);
  return true;
}

std::pair<Route, std::uint64_t> Receiver::settle_eagerly(const Frame& frame) {
  const bool is_inline = frame.kind == FrameKind::kInline;
  is_inline ? return_credit() : release(frame.data);
  ++link_.stats.messages_received;
  link_.stats.bytes_received += frame.data.length;
  ++link_.stats.copies;
  return {is_inline ? Route::kRing : Route::kBlock, ++begun_};
}

}  // namespace shm_tensor
