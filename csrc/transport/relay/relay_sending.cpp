// How a relay's frames leave.

#include <cstring>
#include <numeric>

#include "os/finally.h"
#include "transport/relay/relay.h"

namespace shm_tensor {
namespace {

constexpr auto kLinger = std::chrono::milliseconds(1);
constexpr auto kKeepTickingFor = std::chrono::milliseconds(20);
// What a TCP socket takes without the peer's help, by Linux's smallest default.
constexpr std::uint64_t kSocketRoom = 16 << 10;
// Never reached unless the kernel has less room than that, and the peer is cut off.
constexpr auto kDirectSendLimit = std::chrono::seconds(10);

}  // namespace

void Relay::post(const Frame& frame) {
  Lock lock(mutex_);
  if (outgoing_.empty()) lingering_since_ = Clock::now();
  outgoing_.push_back(frame);
  is_due_ |= !may_linger(frame);
  if (is_due_ && can_send_without_blocking()) {
    try {
      send_batch(lock, *carrier_, kDirectSendLimit);
    } catch (const std::exception& failure) {
      lose(failure);
    }
  }
  if (is_due_ || closed_ || (!outgoing_.empty() && !is_ticking_)) posted_.notify_all();
}

// The peer is in no hurry for credits, or for a small part of its pool.
bool Relay::may_linger(const Frame& frame) {
  if (frame.kind == FrameKind::kCredit) return true;
  if (frame.kind != FrameKind::kRelease || frame.data.offset >= inbox_.pool_bytes) return false;
  lingering_bytes_ += frame.data.length;
  return lingering_bytes_ <= inbox_.pool_bytes / 8;
}

// True if the peer's receive is known to be posted, and the socket to have room.
bool Relay::can_send_without_blocking() const {
  if (carrier_ == nullptr || is_sending_ || closed_ || loss_ || outgoing_.empty() ||
      outgoing_.size() > Batch::kMaxFrames || batches_sent_ >= peer_receives_posted_) {
    return false;
  }
  std::uint64_t bytes =
      std::accumulate(unread_sizes_.begin(), unread_sizes_.end(), std::uint64_t{});
  for (const Frame& frame : outgoing_) bytes += sizeof frame + frame.payload().length;
  return bytes <= kSocketRoom;
}

// Sends what is queued, up to a batch of it. The lock is let go meanwhile.
void Relay::send_batch(Lock& lock, Carrier& carrier, std::chrono::milliseconds limit) {
  Batch& batch = *batch_;
  batch.is_last = closed_ ? 1 : 0;
  batch.receives_posted = receives_posted_;
  for (batch.count = 0; !closed_ && !outgoing_.empty() && batch.count < Batch::kMaxFrames;) {
    batch.frames[batch.count++] = outgoing_.front();
    outgoing_.pop_front();
  }
  is_due_ = !outgoing_.empty();
  lingering_bytes_ = 0;
  const std::vector<Extent> payloads = batch.payloads(outbox_.size());
  std::size_t size = batch.packed_offset();
  unread_sizes_.push_back(size);
  for (const Extent& payload : payloads) unread_sizes_.back() += payload.length;
  ++batches_sent_;

  is_sending_ = true;
  lock.unlock();
  const Finally relock{[&] {
    lock.lock();
    is_sending_ = false;
  }};
  const Buffer bytes(batch_, reinterpret_cast<std::byte*>(&batch));
  const bool is_packed = Batch::are_packed(payloads);
  for (std::size_t i = 0; is_packed && i < payloads.size(); size += payloads[i++].length) {
    std::memcpy(bytes.get() + size, outbox_.bytes.get() + payloads[i].offset, payloads[i].length);
  }
  std::vector<Carrier::Wait> waits{carrier.send(bytes, size, kBatchTag)};
  for (std::size_t i = 0; !is_packed && i < payloads.size(); ++i) {
    waits.push_back(carrier.send(buffer_at(outbox_.bytes, payloads[i].offset), payloads[i].length,
                                 kPayloadTag));
  }
  for (const Carrier::Wait& wait : waits) wait(limit);
  delivered_ += batch.count;
}

// Sleeps until there may be something to send. Returns whether there is.
bool Relay::await_turn(Lock& lock) {
  const auto waited = Clock::now() - lingering_since_;
  if (!is_sending_ && (closed_ || is_due_ || (!outgoing_.empty() && waited >= kLinger)))
    return true;
  is_ticking_ = is_sending_ || waited < kKeepTickingFor;
  posted_.wait_for(lock,
                   is_ticking_ ? kLinger : std::chrono::milliseconds(std::chrono::minutes(1)));
  return false;
}

void Relay::carry_out(Carrier& carrier) {
  Lock lock(mutex_);
  carrier_ = &carrier;
  try {
    for (bool is_last = false; !is_last;) {
      if (!await_turn(lock)) continue;
      is_last = closed_;
      send_batch(lock, carrier, kWholeRun);
      wake_channel();
    }
  } catch (const std::exception& failure) {
    lose(failure);
  }
  carrier_ = nullptr;
}

}  // namespace shm_tensor
