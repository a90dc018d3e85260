#include "transport/relay/relay.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "os/error.h"
#include "os/finally.h"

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

class Relay::End final : public Transport {
 public:
  explicit End(std::shared_ptr<Relay> relay) : relay_(std::move(relay)) {
    outbox_ = relay_->outbox_;
    inbox_ = relay_->inbox_;
  }

  ~End() override {
    const std::lock_guard lock(relay_->mutex_);
    relay_->closed_ = true;
    relay_->posted_.notify_all();
  }

  bool worth_spinning() const override { return false; }
  // Large chunks: a batch costs a round trip and several thread wake-ups, more than overlap gains.
  std::size_t chunk_bytes() const override { return 16 << 20; }

  // Always accepts the frame. Each frame stands for pool space, so the pools bound the queue.
  bool post(const Frame& frame, bool) override {
    relay_->post(frame);
    return true;
  }

  bool poll(Frame& frame) override {
    const std::lock_guard lock(relay_->mutex_);
    if (relay_->incoming_.empty()) return false;
    frame = relay_->incoming_.front();
    relay_->incoming_.pop_front();
    return true;
  }

  std::uint64_t delivered() const override { return relay_->delivered_; }

  std::optional<std::string> loss() const override {
    const std::lock_guard lock(relay_->mutex_);
    return relay_->loss_ ? relay_->loss_ : relay_->liveness_.loss();
  }

  // Every batch causes a wake-up, so this only chooses whom to wake.
  void arm(Interest interest) override {
    relay_->callers_sleep_ = interest == Interest::kWakeCallers;
  }

  void sleep(Clock::duration limit) override {
    pollfd fds[] = {{relay_->bell_.fd().get(), POLLIN, 0}, relay_->liveness_.watch()};
    poll_for(fds, 2, relay_->liveness_.limit(limit));
    if (fds[0].revents != 0) relay_->bell_.clear();
    relay_->liveness_.note(fds[1]);
  }

  void wake() override { relay_->bell_.ring(); }

  std::shared_ptr<Wakeup> callers_wakeup() override { return {relay_, &relay_->callers_}; }

 private:
  std::shared_ptr<Relay> relay_;
};

Relay::Relay(std::size_t pool_bytes, std::size_t peer_pool_bytes, Reservation when, Socket socket)
    : outbox_(Pool::in(Region::create(pool_bytes + kStagingBytes, when))),
      inbox_(Pool::in(Region::create(peer_pool_bytes + kStagingBytes, when))),
      liveness_(std::move(socket)),
      batch_(std::make_shared<Batch>()) {
  outbox_.reserve(outbox_.staging());
  outbox_.region->close_fd();
  inbox_.region->close_fd();
}

std::unique_ptr<Transport> Relay::transport() { return std::make_unique<End>(shared_from_this()); }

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

void Relay::receive_loop(Carrier& carrier) {
  std::deque<std::pair<std::shared_ptr<Batch>, Carrier::Wait>> posted;
  const auto post_receive = [&](const std::shared_ptr<Batch>& batch) {
    const Buffer bytes(batch, reinterpret_cast<std::byte*>(batch.get()));
    posted.emplace_back(batch, carrier.receive(bytes, sizeof(Batch), kBatchTag));
    ++receives_posted_;
  };
  try {
    while (posted.size() < kReceivesAhead) post_receive(std::make_shared<Batch>());
    for (;; posted.pop_front()) {
      const auto& [batch, wait] = posted.front();
      wait(kWholeRun);
      receive_payloads(*batch, carrier);
      publish(*batch);
      if (batch->is_last != 0) return;
      post_receive(batch);
    }
  } catch (const std::exception& failure) {
    Lock lock(mutex_);
    report_loss(failure);
    if (dynamic_cast<const Error*>(&failure) == nullptr) abort_stuck_send(lock);
  }
}

// Copies or receives a batch's payloads into the inbox.
void Relay::receive_payloads(const Batch& batch, Carrier& carrier) {
  batch.validate();
  const std::vector<Extent> payloads = batch.payloads(inbox_.size());
  const bool is_packed = Batch::are_packed(payloads);
  const std::byte* packed = reinterpret_cast<const std::byte*>(&batch) + batch.packed_offset();
  std::vector<Carrier::Wait> waits;
  for (const Extent& payload : payloads) inbox_.reserve(payload);
  for (const Extent& payload : payloads) {
    const Buffer place = buffer_at(inbox_.bytes, payload.offset);
    if (is_packed) {
      std::memcpy(place.get(), packed, payload.length);
      packed += payload.length;
    } else {
      waits.push_back(carrier.receive(place, payload.length, kPayloadTag));
    }
  }
  for (const Carrier::Wait& wait : waits) wait(kWholeRun);
}

// Passes a received batch's frames to the channel, and wakes it.
void Relay::publish(const Batch& batch) {
  {
    const Lock lock(mutex_);
    incoming_.insert(incoming_.end(), batch.frames, batch.frames + batch.count);
    liveness_.note_traffic();
    // The peer posts a new receive for each batch that it reads, so this tells which it has read.
    peer_receives_posted_ = batch.receives_posted;
    const std::uint64_t read =
        peer_receives_posted_ - std::min(peer_receives_posted_, kReceivesAhead);
    while (unread_sizes_.size() > batches_sent_ - read) unread_sizes_.pop_front();
    if (batch.is_last != 0) {
      // Answer with our own last batch, which tells the peer that all of its batches arrived.
      closed_ = true;
      posted_.notify_all();
      if (!loss_) loss_ = "it closed the channel with tensors unsent";
    }
  }
  wake_channel();
}

void Relay::wake_channel() {
  if (callers_sleep_.exchange(false)) {
    callers_.wake_all();
  } else {
    bell_.ring();
  }
}

void Relay::report_loss(const std::exception& failure) {
  constexpr std::size_t kLongest = 300;
  const std::string text = failure.what();
  const std::string line = text.substr(0, std::min(text.find('\n'), kLongest));
  const bool is_ours = dynamic_cast<const Error*>(&failure) != nullptr;
  if (!loss_) {
    loss_ = (is_ours ? "this rank cannot take its data (" : "its process, host or link is down (") +
            line + ")";
  }
  bell_.ring();
}

}  // namespace shm_tensor
