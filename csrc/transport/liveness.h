#pragma once

#include <sys/socket.h>

#include <atomic>
#include <optional>
#include <string>

#include "os/socket.h"
#include "transport/transport.h"

namespace shm_tensor {

// Detects the peer's death by its control socket, for transports whose data goes another way.
//
// The socket can close before the peer's last frames arrive, so the loss is reported only after a
// grace period without traffic.
class Liveness {
 public:
  explicit Liveness(Socket socket) : socket_(std::move(socket)) {}

  const Socket& socket() const { return socket_; }

  // Returns the entry to poll. Pass it to note() afterwards.
  pollfd watch() const { return {hung_up() ? -1 : socket_.fd(), POLLRDHUP, 0}; }
  // Shortens a sleep during the grace period, so that the loss is noticed in time.
  Clock::duration limit(Clock::duration wanted) const {
    return hung_up() && !loss() ? std::min<Clock::duration>(wanted, kGrace / 4) : wanted;
  }

  void note(const pollfd& watched) {
    if (watched.revents == 0) return;
    int code = 0;
    socklen_t size = sizeof code;
    ::getsockopt(socket_.fd(), SOL_SOCKET, SO_ERROR, &code, &size);
    unreachable_ = code == ETIMEDOUT || code == EHOSTUNREACH || code == ENETUNREACH;
    quiet_since_ = Clock::now();
  }

  void note_traffic() {
    if (hung_up()) quiet_since_ = Clock::now();
  }

  std::optional<std::string> loss() const {
    if (!hung_up() || Clock::now() - quiet_since_.load() < kGrace) return std::nullopt;
    return unreachable_ ? "its host or the link to it is down" : kPeerDied;
  }

 private:
  static constexpr auto kGrace = std::chrono::milliseconds(200);

  bool hung_up() const { return quiet_since_.load() != Clock::time_point(); }

  Socket socket_;
  std::atomic<Clock::time_point> quiet_since_{};
  std::atomic<bool> unreachable_{false};
};

}  // namespace shm_tensor
