#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "os/socket.h"
#include "transport/transport.h"
#include "wire/handshake.h"

// The control socket: who may use it, and the steps of a handshake that all transports share.
namespace shm_tensor {

// Each rank makes one and publishes it in the store.
struct Secrets {
  Secret ours;
  Secret theirs;
};

// Waits for the one connection that knows the secret. Others are dropped without an answer, and
// cannot keep the real peer out by staying silent.
class Listener {
 public:
  explicit Listener(ServerSocket server) : server_(std::move(server)) {}

  const Address& address() const { return server_.address(); }
  // Empty at the deadline. A later call carries on.
  std::optional<Socket> admit(const Secrets& secrets, const Deadline& deadline);

 private:
  struct Caller {
    Socket socket;
    std::array<std::byte, sizeof(Greeting)> said{};
    std::size_t length = 0;
  };

  ServerSocket server_;
  std::deque<Caller> callers_;
};

// Connects and greets. Throws kUnavailable if the listener cannot be reached.
Socket call_listener(const Address& address, const Secrets& secrets, const Deadline& deadline);
// Waits for the listener to admit us, and to prove itself.
void await_admission(const Socket& socket, const Secrets& secrets, const Deadline& deadline);

template <typename Record>
Record exchange(const Socket& socket, const Record& ours, const Deadline& deadline) {
  socket.write(&ours, sizeof ours, deadline);
  std::array<std::byte, sizeof(Record)> theirs{};
  socket.read(theirs.data(), theirs.size(), deadline);
  return decode<Record>(theirs.data(), theirs.size());
}

// Runs `step` on both sides. If it fails on either, both throw its error.
void agree(const Socket& socket, const Deadline& deadline, const std::function<void()>& step);

// Moves a known pattern each way. Throws kUnavailable if it does not arrive in time.
constexpr double kProbeSeconds = 20;
void probe(Transport& transport, const Deadline& deadline, double seconds = kProbeSeconds);

}  // namespace shm_tensor
