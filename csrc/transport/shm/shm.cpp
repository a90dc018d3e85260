#include "transport/shm/shm.h"

#include <sched.h>

#include <atomic>

#include "os/wakeup.h"
#include "transport/control.h"
#include "transport/shm/ring.h"

namespace shm_tensor {
namespace {

// A transport between two processes on one host. Each maps the other's outbox as its inbox, so only
// frames have to be moved.
//
// A message is copied twice, on both cores at once. process_vm_readv would copy once, but is slower
// (`make bench-copies`) and needs the right to trace the peer. And a stopped sender that wrote into
// the receiver's tensor could do so after the receive had timed out.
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
    rings_.peer_bell = std::make_shared<Doorbell>(socket_.receive_fd(deadline));
    agree(socket_, deadline, [&] {
      inbox_ = Pool::in(Region::map(their_region, kRingBytes + inbox_.size()), kRingBytes);
      rings_.in = reinterpret_cast<Rings::Ring*>(inbox_.region->data());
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
    rings_.in = rings_.out;
    rings_.peer_bell = bell_;
  }

  ~ShmTransport() override {
    if (!fork_guard_.in_child()) rings_.out->writer_has_left = true;
  }

  bool shares_memory() const override { return true; }
  bool owns_inbox() const override { return lost_ && !rings_.in->writer_has_left; }
  std::shared_ptr<Socket> lifeline() const override { return lifeline_; }
  bool peer_needs_this_core() const override {
    return rings_.in != rings_.out &&
           rings_.in->writers_core.load(std::memory_order_relaxed) == ::sched_getcpu() + 1;
  }
  std::size_t chunk_bytes() const override { return 256 << 10; }

  bool post(const Frame& frame, bool urgent) override {
    if (!rings_.post(frame, urgent)) return false;
    if (const int core = ::sched_getcpu() + 1; core != published_core_) {
      rings_.out->writers_core.store(published_core_ = core, std::memory_order_relaxed);
    }
    return true;
  }

  bool poll(Frame& frame) override { return rings_.poll(frame); }
  bool has_room(std::size_t frames) const override { return rings_.has_room(frames); }
  bool peer_is_asleep() const override { return rings_.peer_awaits(Interest::kEverything); }
  FrameKind next_kind() const override { return rings_.next_kind(); }
  std::uint64_t delivered() const override { return rings_.posted(); }

  std::optional<std::string> loss() const override {
    if (!lost_.load(std::memory_order_acquire)) return std::nullopt;
    return kPeerDied;
  }

  void arm(Interest interest) override { rings_.arm(interest); }

  void sleep(Clock::duration limit) override {
    pollfd fds[] = {{bell_->fd().get(), POLLIN, 0}, {lost_ ? -1 : socket_.fd(), POLLRDHUP, 0}};
    poll_for(fds, 2, limit);
    if (fds[0].revents != 0) bell_->clear();
    if (fds[1].revents != 0) lost_ = true;
  }

  void wake() override { bell_->ring(); }

  std::shared_ptr<Wakeup> callers_wakeup() override {
    return {inbox_.region, &rings_.in->readers_callers};
  }

 private:
  using Rings = RingEnds<1024>;
  static constexpr std::size_t kRingBytes = sizeof(Rings::Ring);

  void create_outbox(std::size_t pool_bytes, Reservation when) {
    bell_ = std::make_shared<Doorbell>();
    const auto region = Region::create(kRingBytes + pool_bytes + kStagingBytes, when);
    region->reserve(region->data(), kRingBytes);
    rings_.out = reinterpret_cast<Rings::Ring*>(region->data());
    outbox_ = Pool::in(region, kRingBytes);
    outbox_.reserve(outbox_.staging());
  }

  ForkGuard fork_guard_;
  Socket socket_;
  std::shared_ptr<Socket> lifeline_;
  std::shared_ptr<Doorbell> bell_;
  Rings rings_;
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
