// The eager path: blocking transfers of small host tensors on an idle shared-memory channel, with
// no Operation and no allocation.
//
// It uses the ordinary frames, so each rank chooses its path by itself. Anything unusual is left to
// the general path, which also reports all errors. Nothing here waits for the mutex, so the caller
// may keep the GIL, which keeps its tensor in place.

#include <algorithm>

#include "channel/call.h"

namespace shm_tensor {
namespace {

// Returns the address of a message's bytes, if `frame` begins a valid message that matches `out`
// exactly. Otherwise returns null.
const std::byte* find_bytes(const Frame& frame, const EagerTensor& out, const Pool& inbox) {
  const bool fits = frame.tag == out.tag && !frame.step.conflicts_with(out.step) &&
                    frame.placement == Placement::kHost && frame.dtype == out.dtype &&
                    frame.item_bytes == out.item_bytes && frame.data.length <= out.size &&
                    frame.dim_count == out.dim_count &&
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

// Locks the mutex if it is free and the channel is open and idle. Otherwise returns an empty lock.
Channel::Lock Channel::lock_if_idle() {
  if (!has_connected_ || !shares_memory_ || in_forked_child()) return {};
  Lock lock = mutex_.try_acquire();
  const bool is_idle = lock && !shared_.is_closing && !ending_ && active_waiters_ == 0 &&
                       sleeping_waiters_ == 0 && !sender_.busy() && !shared_.backed_up() &&
                       shared_.discarded.empty();
  return is_idle ? std::move(lock) : Lock();
}

// Handles releases and credits up to the first other frame, which it leaves in `next_frame_`.
// Returns whether there is one.
bool Channel::peek() {
  while (has_next_frame_ || shared_.transport->poll(next_frame_)) {
    has_next_frame_ = !sender_.reclaim(next_frame_);
    if (has_next_frame_) return true;
    ++frames_read_;
  }
  return false;
}

bool Channel::send_eagerly(const EagerTensor& tensor) {
  const Lock lock = lock_if_idle();
  return lock && !peek() && sender_.send_eagerly(tensor);
}

// Copies the next message into `out`, if it is the very next frame and matches. The frame is
// consumed only on success, so after kRefused the general path receives it from the start.
Channel::Eager Channel::receive_eagerly(const EagerTensor& out, Clock::time_point* wait_began) {
  const Lock lock = lock_if_idle();
  if (!lock || !reader_.is_between_messages() || !receiver_.is_idle(out.tag)) {
    return Eager::kRefused;
  }
  Clock::time_point now;
  if (!peek()) {
    if (wait_began == nullptr || *wait_began != now) return Eager::kNothingYet;
    *wait_began = now = Clock::now();
    if (!spin_until([this] { return peek(); }, now, std::chrono::microseconds(2)))
      return Eager::kNothingYet;
  }
  const std::byte* const source = find_bytes(next_frame_, out, shared_.transport->inbox());
  if (source == nullptr) return Eager::kRefused;
  constexpr std::size_t kHeadStart = 512;
  for (std::size_t at = 0; at < std::min(out.size, kHeadStart); at += kAlignment) {
    __builtin_prefetch(source + at);
  }
  if (now == Clock::time_point()) now = shared_.recorder.now();  // Or else the spin's last reading.
  const Clock::time_point waited = wait_began != nullptr ? *wait_began : Clock::time_point();
  const Clock::time_point started = waited == Clock::time_point() ? now : waited;

  std::uint64_t checksum = 0;
  for (std::size_t copied = 0;;) {
    const Extent part{copied, next_frame_.data.length - copied};
    checksum += shared_.move_bytes(out.data + copied, source + copied, part, out.size);
    copied += part.length;
    if (copied == out.size) break;
    if (!join_next_chunk(out.size)) return Eager::kRefused;
    if (next_frame_.data.length == out.size) now = shared_.recorder.now();
  }
  if (checksum != next_frame_.checksum) return Eager::kRefused;

  has_next_frame_ = false;
  ++frames_read_;
  const auto [route, number] = receiver_.finish_eagerly(next_frame_);
  shared_.recorder.add({out, Direction::kReceive, route, false, false, number, started, waited},
                       out, now);
  if (shared_.backed_up()) delegate_progress();
  return Eager::kDone;
}

// Spins for a block's next chunk, and merges it into the block's first frame, `next_frame_`.
// Returns false if no valid chunk comes in time.
//
// The merged frame looks as if more data had come with it, so the general path can take over at any
// point.
bool Channel::join_next_chunk(std::size_t size) {
  Transport& transport = *shared_.transport;
  const auto has_frame = [&] { return transport.next_kind() != FrameKind{}; };
  if (!has_frame()) {
    if (Clock::time_point now = Clock::now(); !spin_until(has_frame, now)) return false;
  }
  Frame chunk;
  if (transport.next_kind() != FrameKind::kData || !transport.poll(chunk)) return false;
  ++frames_read_;
  Extent& whole = next_frame_.data;
  const bool follows = chunk.data.offset == whole.offset + whole.length && chunk.data.length > 0 &&
                       chunk.data.length <= size - whole.length && whole.length % kAlignment == 0;
  if (!follows) next_frame_.kind = {};  // The general path reports it as malformed.
  whole.length += chunk.data.length;
  next_frame_.checksum = chunk.checksum;
  return follows;
}

void Channel::spin_for_frame() {
  Clock::time_point now = Clock::now();
  if (const Lock lock = lock_if_idle()) spin_until([this] { return peek(); }, now);
}

// Spins until `condition` holds, with the mutex held, and keeps `now` up to date. Returns false
// once the general path would be cheaper, or another thread wants the mutex.
template <typename Condition>
bool Channel::spin_until(const Condition& condition, Clock::time_point& now,
                         std::chrono::microseconds limit) {
  constexpr int kPollsPerLook = 16;
  if (shared_.transport->peer_needs_this_core()) return false;
  for (const Clock::time_point end = now + limit; now < end && !mutex_.is_wanted();) {
    for (int polls = 0; polls < kPollsPerLook; ++polls) {
      if (condition()) return true;
      cpu_relax();
    }
    const Clock::time_point before = std::exchange(now, Clock::now());
    shared_.stats.waited += now - before;
  }
  return false;
}

bool Sender::send_eagerly(const EagerTensor& tensor) {
  const Pool& outbox = shared_.transport->outbox();
  const std::size_t chunk = chunk_length(tensor.size);
  // A tensor in the pool may be sent without a copy, which only the general path does.
  if (outbox.contains(tensor.data) || !shared_.transport->has_room(tensor.size / chunk + 1)) {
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
  frame.step = tensor.step;
  frame.dtype = tensor.dtype;
  frame.item_bytes = tensor.item_bytes;
  frame.dim_count = tensor.dim_count;
  std::copy_n(tensor.dims, tensor.dim_count, frame.dims);
  std::byte* const place = is_inline ? frame.inline_bytes() : outbox.bytes.get() + *block;
  // Read the clock after posting, so that a spinning peer does not wait for it. But read it first
  // if the peer is asleep: once woken, it may take our core.
  Clock::time_point now =
      shared_.transport->peer_is_asleep() ? shared_.recorder.now() : Clock::time_point();
  for (std::size_t sent = 0; sent < tensor.size; sent += chunk) {
    const Extent part{sent, std::min(chunk, tensor.size - sent)};
    frame.data = {*block + sent, part.length};
    frame.checksum += shared_.move_bytes(place + sent, tensor.data + sent, part, tensor.size);
    shared_.post(frame);
    if (now == Clock::time_point()) now = shared_.recorder.now();
    frame.kind = FrameKind::kData;
    frame.dim_count = 0;
  }

  ++shared_.stats.messages_sent;
  shared_.stats.bytes_sent += tensor.size;
  ++shared_.stats.copies;
  const Route route = is_inline ? Route::kRing : Route::kBlock;
  shared_.recorder.add({tensor, Direction::kSend, route, false, false, ++begun_, now, {}}, tensor,
                       tensor.size > chunk ? shared_.recorder.now() : now);
  return true;
}

std::pair<Route, std::uint64_t> Receiver::finish_eagerly(const Frame& frame) {
  const bool is_inline = frame.kind == FrameKind::kInline;
  if (is_inline) {
    return_credit();
  } else {
    release(frame.data);
  }
  ++shared_.stats.messages_received;
  shared_.stats.bytes_received += frame.data.length;
  ++shared_.stats.copies;
  return {is_inline ? Route::kRing : Route::kBlock, ++begun_};
}

}  // namespace shm_tensor
