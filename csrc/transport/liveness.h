#pragma once

#include <sys/socket.h>

#include <atomic>
#include <optional>
#include <string>
#include <utility>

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
  // Shortens a sleep during the grace period, so that the loss is noticed in time. It also shortens
  // the next one, as the period may have ended after the sleeper last asked for loss().
  Clock::duration limit(Clock::duration wanted) {
    const bool was_lost = std::exchange(was_lost_, loss().has_value());
    const bool is_settled = !hung_up() || (was_lost && was_lost_);
    return is_settled ? wanted : std::min<Clock::duration>(wanted, kGrace / 4);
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
  bool was_lost_ = false;  // At the last sleep.
};

}  // namespace shm_tensor
