// The relay's sending side: queueing frames, and sending them in batches.

#include <cstring>
#include <numeric>

#include "os/finally.h"
#include "transport/relay/relay.h"

namespace shm_tensor {
namespace {

constexpr auto kLongestDelay = std::chrono::milliseconds(1);
constexpr auto kKeepTickingFor = std::chrono::milliseconds(20);
// How much a TCP socket accepts while the peer is not reading, by Linux's smallest default.
constexpr std::uint64_t kSocketRoom = 16 << 10;
// The timeout of a send on the posting thread. It expires only if the socket has less room than
// kSocketRoom and the peer is cut off.
constexpr auto kDirectSendLimit = std::chrono::seconds(10);

}  // namespace

// Queues a frame. If it is due, sends it from this thread when possible, or else wakes send_loop().
void Relay::post(const Frame& frame) {
  Lock lock(mutex_);
  if (outgoing_.empty()) delayed_since_ = Clock::now();
  outgoing_.push_back(frame);
  is_due_ |= !may_delay(frame);
  if (is_due_ && can_send_without_blocking()) {
    try {
      send_batch(lock, *carrier_, kDirectSendLimit);
    } catch (const std::exception& failure) {
      report_loss(failure);
    }
  }
  if (is_due_ || closed_ || (!outgoing_.empty() && !is_ticking_)) posted_.notify_all();
}

// Whether a frame can wait for the next batch. Credits can, and so can releases of up to an eighth
// of the peer's pool in all.
bool Relay::may_delay(const Frame& frame) {
  if (frame.kind == FrameKind::kCredit) return true;
  if (frame.kind != FrameKind::kRelease || frame.data.offset >= inbox_.pool_bytes) return false;
  delayed_bytes_ += frame.data.length;
  return delayed_bytes_ <= inbox_.pool_bytes / 8;
}

// Whether the peer is known to have posted a receive, and the socket to have room for the queue.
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

// Sends one batch from the queue, and waits until it has left. Unlocks `lock` meanwhile.
void Relay::send_batch(Lock& lock, Carrier& carrier, std::chrono::milliseconds limit) {
  Batch& batch = *batch_;
  batch.is_last = closed_ ? 1 : 0;
  batch.receives_posted = receives_posted_;
  for (batch.count = 0; !closed_ && !outgoing_.empty() && batch.count < Batch::kMaxFrames;) {
    batch.frames[batch.count++] = outgoing_.front();
    outgoing_.pop_front();
  }
  is_due_ = !outgoing_.empty();
  delayed_bytes_ = 0;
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
  if (is_packed) {
    for (const Extent& payload : payloads) {
      std::memcpy(bytes.get() + size, outbox_.bytes.get() + payload.offset, payload.length);
      size += payload.length;
    }
  }
  std::vector<Carrier::Wait> waits{carrier.send(bytes, size, kBatchTag)};
  if (!is_packed) {
    for (const Extent& payload : payloads) {
      waits.push_back(
          carrier.send(buffer_at(outbox_.bytes, payload.offset), payload.length, kPayloadTag));
    }
  }
  for (const Carrier::Wait& wait : waits) wait(limit);
  delivered_ += batch.count;
}

// Fails a send that outlasts the carrier's failure. Gloo never ends one that it was still writing.
//
// It first waits a moment, or it could fail a send that the peer has received.
void Relay::abort_stuck_send(Lock& lock) {
  const Deadline grace(0.2);
  while (is_sending_ && !grace.expired()) posted_.wait_for(lock, kLongestDelay);
  if (is_sending_ && carrier_ != nullptr) carrier_->abort_sends();
}

// Returns true if a batch is due. Otherwise sleeps until one may be, and returns false.
bool Relay::await_due_batch(Lock& lock) {
  const auto waited = Clock::now() - delayed_since_;
  if (!is_sending_ && (closed_ || is_due_ || (!outgoing_.empty() && waited >= kLongestDelay)))
    return true;
  is_ticking_ = is_sending_ || waited < kKeepTickingFor;
  posted_.wait_for(
      lock, is_ticking_ ? kLongestDelay : std::chrono::milliseconds(std::chrono::minutes(1)));
  return false;
}

void Relay::send_loop(Carrier& carrier) {
  Lock lock(mutex_);
  carrier_ = &carrier;
  try {
    for (bool is_last = false; !is_last;) {
      if (!await_due_batch(lock)) continue;
      is_last = closed_;
      send_batch(lock, carrier, kWholeRun);
      wake_channel();
    }
  } catch (const std::exception& failure) {
    report_loss(failure);
  }
  carrier_ = nullptr;
}

}  // namespace shm_tensor
