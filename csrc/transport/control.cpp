#include "transport/control.h"

#include <vector>

namespace shm_tensor {
namespace {

void greet(const Socket& socket, const Secrets& secrets, const Deadline& deadline) {
  Greeting greeting;
  greeting.secret = secrets.theirs;
  socket.write(&greeting, sizeof greeting, deadline);
}

void check_greeting(const std::byte* greeting, const Secrets& secrets) {
  if (!decode<Greeting>(greeting, sizeof(Greeting)).proves(secrets.ours)) {
    throw_malformed("the peer does not know the secret");
  }
}

std::byte probe_byte(std::size_t index) { return static_cast<std::byte>(index % 251); }

}  // namespace

std::optional<Socket> Listener::admit(const Secrets& secrets, const Deadline& deadline) {
  constexpr std::size_t kMaxCallers = 32;
  do {
    std::vector<pollfd> fds{{server_.fd(), POLLIN, 0}};
    for (const Caller& caller : callers_) fds.push_back({caller.socket.fd(), POLLIN, 0});
    poll_for(fds.data(), fds.size(), deadline.slice());
    deadline.check_interrupt();

    if (auto socket = server_.accept(); socket && !socket->peer_is_other_user()) {
      if (callers_.size() == kMaxCallers) callers_.pop_front();
      callers_.push_back({std::move(*socket)});
    }
    for (auto caller = callers_.begin(); caller != callers_.end();) {
      try {
        caller->length += caller->socket.read_available(caller->greeting.data() + caller->length,
                                                        caller->greeting.size() - caller->length);
        if (caller->length < caller->greeting.size()) {
          ++caller;
          continue;
        }
        check_greeting(caller->greeting.data(), secrets);
      } catch (const Error&) {
        caller = callers_.erase(caller);
        continue;
      }
      Socket peer = std::move(caller->socket);
      callers_.clear();
      greet(peer, secrets, deadline);
      return peer;
    }
  } while (!deadline.expired());
  return std::nullopt;
}

Socket call_listener(const Address& address, const Secrets& secrets, const Deadline& deadline) {
  Socket socket = Socket::dial(address, deadline);
  if (socket.peer_is_other_user()) {
    throw Error(Fault::kUnavailable, "the peer runs as another user");
  }
  greet(socket, secrets, deadline);
  return socket;
}

void await_admission(const Socket& socket, const Secrets& secrets, const Deadline& deadline) {
  std::array<std::byte, sizeof(Greeting)> greeting{};
  socket.read(greeting.data(), greeting.size(), deadline);
  check_greeting(greeting.data(), secrets);
}

void agree(const Socket& socket, const Deadline& deadline, const std::function<void()>& step) {
  std::optional<Error> failure;
  Verdict ours;
  try {
    step();
  } catch (const Error& error) {
    failure = error;
    ours = {static_cast<std::uint8_t>(error.fault()), Text<511>(error.what())};
  }
  const Verdict theirs = exchange(socket, ours, deadline);
  // Both sides must fall back or neither, so any other fault wins over kUnavailable.
  const auto their_fault = static_cast<Fault>(theirs.fault);
  const bool theirs_is_grave = theirs.fault != 0 && their_fault != Fault::kUnavailable;
  if (failure && !(failure->fault() == Fault::kUnavailable && theirs_is_grave))
    throw Error(*failure);
  if (theirs.fault != 0) throw Error(their_fault, "on the peer: " + theirs.reason.str());
}

void probe(Transport& transport, const Deadline& deadline, double seconds) {
  constexpr std::size_t kBytes = 16 << 10;  // Several packets, so that a wrong MTU shows.
  const Pool& outbox = transport.outbox();
  const Pool& inbox = transport.inbox();
  for (std::size_t i = 0; i < kBytes; ++i)
    outbox.bytes.get()[outbox.pool_bytes + i] = probe_byte(i);

  Frame frame;
  frame.kind = FrameKind::kProbe;
  frame.data = {outbox.pool_bytes, kBytes};
  transport.post(frame, true);

  const Deadline try_deadline(seconds);
  bool arrived = false;
  while (true) {
    transport.arm(Interest::kEverything);
    Frame next;
    if (transport.poll(arrived ? next : frame)) {
      if (arrived) throw_malformed("a frame before the handshake ended");
      arrived = true;
    }
    if (arrived && transport.delivered() > 0) break;
    if (auto loss = transport.loss()) throw Error(Fault::kUnavailable, "a test failed: " + *loss);
    if (try_deadline.expired())
      throw Error(Fault::kUnavailable, "a test message did not get through");
    if (deadline.expired()) throw Error(Fault::kTimeout, "it stopped answering in the handshake");
    transport.sleep(deadline.slice());
    deadline.check_interrupt();
  }
  bool intact = frame.kind == FrameKind::kProbe;
  for (std::size_t i = 0; i < kBytes; ++i) {
    intact &= inbox.bytes.get()[inbox.pool_bytes + i] == probe_byte(i);
  }
  if (!intact) throw Error(Fault::kUnavailable, "a test message arrived damaged");
}

}  // namespace shm_tensor
