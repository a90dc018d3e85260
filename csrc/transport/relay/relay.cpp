#include "transport/relay/relay.h"

namespace shm_tensor {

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
  // Each batch costs a round trip and several threads' wake-ups, far more than overlap gains.
  std::size_t chunk_bytes() const override { return 16 << 20; }

  // Never refuses: each frame stands for pool space, so the pools bound the queue.
  bool post(const Frame& frame, bool) override {
    const std::lock_guard lock(relay_->mutex_);
    relay_->outgoing_.push_back(frame);
    relay_->posted_.notify_all();
    return true;
  }

  bool poll(Frame& frame) override {
    const std::lock_guard lock(relay_->mutex_);
    if (relay_->incoming_.empty()) return false;
    frame = relay_->incoming_.front();
    relay_->incoming_.pop_front();
    return true;
  }

  std::uint64_t delivered() const override {
    const std::lock_guard lock(relay_->mutex_);
    return relay_->delivered_;
  }

  std::optional<std::string> loss() const override {
    const std::lock_guard lock(relay_->mutex_);
    return relay_->loss_ ? relay_->loss_ : relay_->liveness_.loss();
  }

  void arm(Interest) override {}  // Every batch rings.

  void sleep(Clock::duration limit) override {
    pollfd fds[] = {{relay_->bell_.fd().get(), POLLIN, 0}, relay_->liveness_.watch()};
    poll_for(fds, 2, relay_->liveness_.limit(limit));
    if (fds[0].revents != 0) relay_->bell_.clear();
    relay_->liveness_.note(fds[1]);
  }

  void wake() override { relay_->bell_.ring(); }

 private:
  std::shared_ptr<Relay> relay_;
};

Relay::Relay(std::size_t pool_bytes, std::size_t peer_pool_bytes, Reservation when, Socket socket)
    : outbox_(Pool::in(Region::create(pool_bytes + kStagingBytes, when))),
      inbox_(Pool::in(Region::create(peer_pool_bytes + kStagingBytes, when))),
      liveness_(std::move(socket)) {
  outbox_.reserve(outbox_.staging());
  outbox_.region->close_fd();
  inbox_.region->close_fd();
}

bool Relay::peer_hung_up() const {
  pollfd watched{liveness_.socket().fd(), POLLRDHUP, 0};
  return poll_for(&watched, 1, {});
}

std::unique_ptr<Transport> Relay::transport() { return std::make_unique<End>(shared_from_this()); }

bool Relay::take(Batch& batch, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  while (!closed_ && outgoing_.empty()) {
    if (deadline.expired()) return false;
    posted_.wait_for(lock, std::chrono::seconds(1));
  }
  batch.count = 0;
  batch.is_last = closed_ ? 1 : 0;
  for (; !closed_ && !outgoing_.empty() && batch.count < Batch::kMaxFrames; outgoing_.pop_front()) {
    batch.frames[batch.count++] = outgoing_.front();
  }
  return true;
}

void Relay::sent(const Batch& batch) {
  const std::lock_guard lock(mutex_);
  delivered_ += batch.count;
  bell_.ring();
}

void Relay::put(const Batch& batch) {
  const std::lock_guard lock(mutex_);
  incoming_.insert(incoming_.end(), batch.frames, batch.frames + batch.count);
  liveness_.note_traffic();
  if (batch.is_last != 0) {
    // Our own last batch tells the peer that everything of its own has arrived.
    closed_ = true;
    posted_.notify_all();
    if (!loss_) loss_ = "it closed the channel with tensors unsent";
  }
  bell_.ring();
}

void Relay::lose(const std::string& why) {
  const std::lock_guard lock(mutex_);
  if (!loss_) loss_ = why;
  bell_.ring();
}

}  // namespace shm_tensor
