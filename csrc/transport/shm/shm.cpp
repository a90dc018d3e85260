#include "transport/shm/shm.h"

#include <sched.h>

#include <atomic>
#include <cstring>

#include "os/wakeup.h"
#include "transport/control.h"

namespace shm_tensor {
namespace {

// The ring of frames in front of each pool. Each field has two cache lines to itself, because the
// prefetcher fetches lines in pairs.
struct SharedRing {
  static constexpr std::uint64_t kSlots = 1024;
  // How often the reader updates `frames_read`. Each update moves a cache line between cores.
  static constexpr std::uint64_t kReportEvery = kSlots / 4;

  struct alignas(128) Slot {
    std::atomic<std::uint64_t> number;  // The number of the frame in this slot, from 1.
    std::byte frame[sizeof(Frame)];
  };
  // How many of a frame's bytes lie in the slot's first cache line, and in its first two.
  static constexpr std::size_t kInOneLine = 64 - offsetof(Slot, frame);
  static constexpr std::size_t kInTwoLines = kInOneLine + 64;

  alignas(128) std::atomic<std::uint64_t> frames_read;
  alignas(128) std::atomic<std::uint32_t> reader_interest;  // An Interest, or 0 once woken.
  alignas(128) Wakeup readers_callers;
  alignas(128) std::atomic<int> writers_core;  // The core of its last post, plus one.
  std::atomic<bool> writer_has_left;           // It closed or aborted the channel, and did not die.
  alignas(4096) Slot slots[kSlots];
};

// A transport between two processes on one host. Each maps the other's outbox as its inbox, so only
// frames have to be moved.
class ShmTransport final : public Transport {
 public:
  ShmTransport(Socket socket, std::size_t pool_bytes, bool is_lower, Reservation when,
               const Deadline& deadline)
      : socket_(std::move(socket)) {
    inbox_.pool_bytes = exchange(socket_, PoolInfo{pool_bytes}, deadline).pool_bytes;
    agree(socket_, deadline, [&] { create_outbox(pool_bytes, when); });

    socket_.send_fd(outbox_.region->fd(), deadline);
    socket_.send_fd(bell_->fd(), deadline);
    outbox_.region->close_fd();  // Makes room for one of the two that are coming.
    const Fd their_region = socket_.receive_fd(deadline);
    peer_bell_ = std::make_shared<Doorbell>(socket_.receive_fd(deadline));
    agree(socket_, deadline, [&] {
      inbox_ = Pool::in(Region::map(their_region, kRingBytes + inbox_.size()), kRingBytes);
      in_ = reinterpret_cast<SharedRing*>(inbox_.region->data());
    });
    std::pair<Fd, Fd> ends;
    agree(socket_, deadline, [&] {
      if (is_lower) ends = Socket::pair();
    });
    if (is_lower) socket_.send_fd(ends.second, deadline);
    lifeline_ =
        std::make_shared<Socket>(is_lower ? std::move(ends.first) : socket_.receive_fd(deadline));
    agree(socket_, deadline, [&] { probe(*this, deadline); });
  }

  // A loopback transport: the outbox is also the inbox.
  ShmTransport(std::size_t pool_bytes, Reservation when) {
    create_outbox(pool_bytes, when);
    inbox_ = outbox_;
    in_ = out_;
    peer_bell_ = bell_;
  }

  ~ShmTransport() override {
    if (!fork_guard_.in_child()) out_->writer_has_left = true;
  }

  bool shares_memory() const override { return true; }
  bool owns_inbox() const override { return lost_ && !in_->writer_has_left; }
  std::shared_ptr<Socket> lifeline() const override { return lifeline_; }
  bool peer_needs_this_core() const override {
    return in_ != out_ && in_->writers_core.load(std::memory_order_relaxed) == ::sched_getcpu() + 1;
  }
  std::size_t chunk_bytes() const override { return 256 << 10; }

  bool post(const Frame& frame, bool urgent) override {
    if (!has_room(1)) {
      ring_peer(Interest::kUrgentFrames);
      return false;
    }
    SharedRing::Slot& slot = out_->slots[posted_ % SharedRing::kSlots];
    // Write the cache line that the reader polls last, so that it moves between cores only once.
    const std::size_t size = frame.bytes_in_use();
    copy_lines(slot.frame, reinterpret_cast<const std::byte*>(&frame), size);
    std::memcpy(slot.frame, &frame, SharedRing::kInOneLine);
    slot.number.store(++posted_, std::memory_order_release);
    if (const int core = ::sched_getcpu() + 1; core != published_core_) {
      out_->writers_core.store(published_core_ = core, std::memory_order_relaxed);
    }
    ring_peer(urgent ? Interest::kUrgentFrames : Interest::kEverything);
    return true;
  }

  bool poll(Frame& frame) override {
    const SharedRing::Slot& slot = in_->slots[polled_ % SharedRing::kSlots];
    __builtin_prefetch(slot.frame + SharedRing::kInOneLine);
    if (slot.number.load(std::memory_order_acquire) != polled_ + 1) return false;
    std::memcpy(static_cast<void*>(&frame), slot.frame, SharedRing::kInOneLine);
    copy_lines(reinterpret_cast<std::byte*>(&frame), slot.frame, frame.bytes_in_use());
    if (++polled_ % SharedRing::kReportEvery == 0) {
      in_->frames_read.store(polled_, std::memory_order_release);
      ring_peer(Interest::kEverything);
    }
    return true;
  }

  bool has_room(std::size_t frames) const override {
    return posted_ - out_->frames_read.load(std::memory_order_acquire) <=
           SharedRing::kSlots - frames;
  }

  bool peer_is_asleep() const override {
    return out_->reader_interest.load(std::memory_order_relaxed) >=
           static_cast<std::uint32_t>(Interest::kEverything);
  }

  FrameKind next_kind() const override {
    const SharedRing::Slot& slot = in_->slots[polled_ % SharedRing::kSlots];
    if (slot.number.load(std::memory_order_acquire) != polled_ + 1) return {};
    return static_cast<FrameKind>(slot.frame[offsetof(Frame, kind)]);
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
    // Pairs with the fence in ring_peer(): either we see the peer's frame, or it sees our interest.
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  void sleep(Clock::duration limit) override {
    pollfd fds[] = {{bell_->fd().get(), POLLIN, 0}, {lost_ ? -1 : socket_.fd(), POLLRDHUP, 0}};
    poll_for(fds, 2, limit);
    if (fds[0].revents != 0) bell_->clear();
    if (fds[1].revents != 0) lost_ = true;
  }

  void wake() override { bell_->ring(); }

  std::shared_ptr<Wakeup> callers_wakeup() override {
    return {inbox_.region, &in_->readers_callers};
  }

 private:
  static constexpr std::size_t kRingBytes = sizeof(SharedRing);

  void create_outbox(std::size_t pool_bytes, Reservation when) {
    bell_ = std::make_shared<Doorbell>();
    const auto region = Region::create(kRingBytes + pool_bytes + kStagingBytes, when);
    region->reserve(region->data(), kRingBytes);
    out_ = reinterpret_cast<SharedRing*>(region->data());
    outbox_ = Pool::in(region, kRingBytes);
    outbox_.reserve(outbox_.staging());
  }

  // Copies the part of a frame of `size` bytes that lies beyond the slot's first cache line.
  static void copy_lines(std::byte* to, const std::byte* from, std::size_t size) {
    constexpr std::size_t kOne = SharedRing::kInOneLine;
    constexpr std::size_t kTwo = SharedRing::kInTwoLines;
    if (size > kOne) std::memcpy(to + kOne, from + kOne, kTwo - kOne);
    if (size > kTwo) std::memcpy(to + kTwo, from + kTwo, sizeof(Frame) - kTwo);
  }

  // Wakes the peer, if the interest that it has armed is `needed` or more.
  void ring_peer(Interest needed) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (out_->reader_interest.load(std::memory_order_relaxed) <
        static_cast<std::uint32_t>(needed)) {
      return;
    }
    const std::uint32_t interest = out_->reader_interest.exchange(0);
    if (interest == static_cast<std::uint32_t>(Interest::kWakeCallers)) {
      out_->readers_callers.wake_all();
    } else if (interest != 0) {
      peer_bell_->ring();
    }
  }

  ForkGuard fork_guard_;
  Socket socket_;
  std::shared_ptr<Socket> lifeline_;
  std::shared_ptr<Doorbell> bell_;
  std::shared_ptr<Doorbell> peer_bell_;
  SharedRing* out_ = nullptr;
  SharedRing* in_ = nullptr;
  std::uint64_t posted_ = 0;
  std::uint64_t polled_ = 0;
  int published_core_ = 0;
  std::atomic<bool> lost_{false};
};

}  // namespace

std::unique_ptr<Transport> connect_shm(Socket socket, std::size_t pool_bytes, bool is_lower,
                                       const Deadline& deadline, Reservation when) {
  return std::make_unique<ShmTransport>(std::move(socket), pool_bytes, is_lower, when, deadline);
}

std::unique_ptr<Transport> connect_shm_to_self(std::size_t pool_bytes, Reservation when) {
  return std::make_unique<ShmTransport>(pool_bytes, when);
}

}  // namespace shm_tensor
