#include "transport/shm/shm.h"

#include <atomic>
#include <cstring>

#include "transport/control.h"

namespace shm_tensor {
namespace {

// Stands before each pool. Fields have a pair of cache lines each, as the prefetcher fetches pairs.
struct SharedRing {
  static constexpr std::uint64_t kSlots = 1024;
  // The reader reports this seldom, so that the line seldom changes hands.
  static constexpr std::uint64_t kReportEvery = kSlots / 4;

  struct alignas(128) Slot {
    std::atomic<std::uint64_t> number;  // Of the frame in it, from 1.
    Frame frame;
  };

  alignas(128) std::atomic<std::uint64_t> frames_read;
  alignas(128) std::atomic<std::uint32_t> reader_interest;  // An Interest, or 0 once rung.
  alignas(4096) Slot slots[kSlots];
};

class ShmTransport final : public Transport {
 public:
  ShmTransport(Socket socket, std::size_t pool_bytes, const Deadline& deadline)
      : socket_(std::move(socket)) {
    outbox_.pool_bytes = pool_bytes;
    inbox_.pool_bytes = exchange(socket_, PoolTerms{pool_bytes}, deadline).pool_bytes;

    Region ours;
    agree(socket_, deadline, [&] {
      bell_.emplace();
      ours = create_region(sizeof(SharedRing) + outbox_.size());
    });
    out_ = reinterpret_cast<SharedRing*>(ours.bytes.get());
    outbox_.bytes = buffer_at(ours.bytes, sizeof(SharedRing));

    socket_.send_fd(ours.fd, deadline);
    socket_.send_fd(bell_->fd(), deadline);
    ours.fd = Fd();  // Makes room for one of the two that are coming.
    const Fd their_region = socket_.receive_fd(deadline);
    peer_bell_.emplace(socket_.receive_fd(deadline));
    agree(socket_, deadline, [&] {
      const Buffer theirs = map_region(their_region, sizeof(SharedRing) + inbox_.size());
      in_ = reinterpret_cast<SharedRing*>(theirs.get());
      inbox_.bytes = buffer_at(theirs, sizeof(SharedRing));
    });
    agree(socket_, deadline, [&] { probe(*this, deadline); });
  }

  bool shares_memory() const override { return true; }
  std::size_t chunk_bytes() const override { return 256 << 10; }

  bool post(const Frame& frame, bool urgent) override {
    if (posted_ - out_->frames_read.load(std::memory_order_acquire) >= SharedRing::kSlots) {
      ring_peer(Interest::kUrgentFrames);
      return false;
    }
    SharedRing::Slot& slot = out_->slots[posted_ % SharedRing::kSlots];
    slot.frame = frame;
    slot.number.store(++posted_, std::memory_order_release);
    ring_peer(urgent ? Interest::kUrgentFrames : Interest::kEverything);
    return true;
  }

  bool poll(Frame& frame) override {
    const SharedRing::Slot& slot = in_->slots[polled_ % SharedRing::kSlots];
    if (slot.number.load(std::memory_order_acquire) != polled_ + 1) return false;
    frame = slot.frame;
    if (++polled_ % SharedRing::kReportEvery == 0) {
      in_->frames_read.store(polled_, std::memory_order_release);
      ring_peer(Interest::kEverything);
    }
    return true;
  }

  std::uint64_t delivered() const override { return posted_; }

  std::optional<std::string> loss() const override {
    if (!lost_.load(std::memory_order_acquire)) return std::nullopt;
    return kPeerDied;
  }

  void arm(Interest interest) override {
    const auto wanted = static_cast<std::uint32_t>(interest);
    if (in_->reader_interest.load(std::memory_order_relaxed) == wanted) return;
    in_->reader_interest.store(wanted, std::memory_order_relaxed);
    // With the fence in ring_peer: either we see the peer's frame, or it sees our interest.
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  void sleep(Clock::duration limit) override {
    pollfd fds[] = {{bell_->fd().get(), POLLIN, 0}, {lost_ ? -1 : socket_.fd(), POLLRDHUP, 0}};
    poll_for(fds, 2, limit);
    if (fds[0].revents != 0) bell_->clear();
    if (fds[1].revents != 0) lost_ = true;
  }

  void wake() override { bell_->ring(); }

 private:
  // Wakes the peer if it has asked for at least this much.
  void ring_peer(Interest needed) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (out_->reader_interest.load(std::memory_order_relaxed) >=
            static_cast<std::uint32_t>(needed) &&
        out_->reader_interest.exchange(0) != 0) {
      peer_bell_->ring();
    }
  }

  Socket socket_;
  std::optional<Doorbell> bell_;
  std::optional<Doorbell> peer_bell_;
  SharedRing* out_ = nullptr;
  SharedRing* in_ = nullptr;
  std::uint64_t posted_ = 0;
  std::uint64_t polled_ = 0;
  std::atomic<bool> lost_{false};
};

}  // namespace

std::unique_ptr<Transport> connect_shm(Socket socket, std::size_t pool_bytes,
                                       const Deadline& deadline) {
  return std::make_unique<ShmTransport>(std::move(socket), pool_bytes, deadline);
}

}  // namespace shm_tensor
