#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "os/socket.h"
#include "transport/transport.h"
#include "wire/handshake.h"

// Authentication of the control socket, and the handshake steps that all transports share.
namespace shm_tensor {

// The two ranks' secrets. Each rank makes one and publishes it in the store.
struct Secrets {
  Secret ours;
  Secret theirs;
};

// Accepts the one connection that knows the secret.
//
// Others are dropped without an answer, and cannot keep the real peer out by staying silent.
class Listener {
 public:
  explicit Listener(ServerSocket server) : server_(std::move(server)) {}

  const Address& address() const { return server_.address(); }
  // Returns the peer's connection, or nothing at the deadline. A later call continues the wait.
  std::optional<Socket> admit(const Secrets& secrets, const Deadline& deadline);

 private:
  struct Caller {
    Socket socket;
    std::array<std::byte, sizeof(Greeting)> greeting{};
    std::size_t length = 0;
  };

  ServerSocket server_;
  std::deque<Caller> callers_;
};

// Connects and sends our Greeting. Throws kUnavailable if the listener cannot be reached.
Socket call_listener(const Address& address, const Secrets& secrets, const Deadline& deadline);
// Waits for the listener's Greeting, which it sends once it has accepted ours, and checks it.
void await_admission(const Socket& socket, const Secrets& secrets, const Deadline& deadline);

// Sends our record, and returns the peer's after validating it.
template <typename Record>
Record exchange(const Socket& socket, const Record& ours, const Deadline& deadline) {
  socket.write(&ours, sizeof ours, deadline);
  std::array<std::byte, sizeof(Record)> theirs{};
  socket.read(theirs.data(), theirs.size(), deadline);
  return decode<Record>(theirs.data(), theirs.size());
}

// Runs `step`, and exchanges the outcome with the peer. If it failed on either side, both throw.
void agree(const Socket& socket, const Deadline& deadline, const std::function<void()>& step);

// Tests a transport by sending a known pattern each way. Throws kUnavailable if that arrives late
// or damaged.
constexpr double kProbeSeconds = 20;
void probe(Transport& transport, const Deadline& deadline, double seconds = kProbeSeconds);

}  // namespace shm_tensor
