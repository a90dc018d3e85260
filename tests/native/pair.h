#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <future>
#include <string>
#include <vector>

#include "channel/channel.h"
#include "transport/control.h"
#include "transport/rdma/rdma.h"
#include "transport/shm/shm.h"

// Two connected ends, in one process or two, over the transport that TEST_TRANSPORT names.
namespace shm_tensor::testing {

using Bytes = std::vector<std::byte>;
constexpr std::size_t kMiB = 1 << 20;

inline std::string variable_or(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}
inline bool over_rdma() { return variable_or("TEST_TRANSPORT", "") == "rdma"; }
inline Deadline patiently() { return Deadline(60); }
inline void sleep_ms(double ms) {
  std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(ms));
}

// What `action` throws. If it throws nothing, the fault is none of the real ones.
template <typename Action>
Error failure_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return {Fault{}, "nothing was thrown"};
}

struct Setup {
  std::size_t pool_bytes = 2 * kMiB;
  std::uint64_t backlog_bytes = 64 * kMiB;
  bool verify = false;
};

// Differs with the seed and at every position.
inline Bytes pattern(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size);
  for (std::size_t at = 0; at < size; at += 8) {
    const std::uint64_t word = (at + (seed << 32) + 1) * 0xd6e8feb86659fd93;
    const std::uint64_t mixed = word ^ (word >> 32);
    std::memcpy(&bytes[at], &mixed, std::min<std::size_t>(8, size - at));
  }
  return bytes;
}

inline Descriptor byte_row(std::size_t size) {
  return {0, 1, Placement::kHost, {static_cast<std::int64_t>(size)}};
}

inline std::shared_ptr<Send> sending(const Buffer& bytes, std::size_t size, std::int64_t tag = 0) {
  auto send = std::make_shared<Send>();
  send->tag = tag;
  send->descriptor = byte_row(size);
  send->data = bytes.get();
  send->keepalive = bytes;
  return send;
}

inline std::shared_ptr<Send> sending(Bytes bytes, std::int64_t tag = 0) {
  const auto owner = std::make_shared<Bytes>(std::move(bytes));
  return sending(Buffer(owner, owner->data()), owner->size(), tag);
}

inline std::shared_ptr<Receive> receiving(std::int64_t tag = 0, Bytes* out = nullptr) {
  auto receive = std::make_shared<Receive>();
  receive->tag = tag;
  if (out != nullptr) {
    receive->expected = byte_row(out->size());
    receive->out = out->data();
  }
  return receive;
}

inline Bytes bytes_of(const Receive& receive) {
  const std::byte* start = receive.arrival.payload.get();
  return {start, start + receive.arrival.length};
}

// Comparing vectors directly is slow under sanitizers and emulation.
inline bool same(const Bytes& one, const Bytes& other) {
  return one.size() == other.size() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0);
}

// An open channel, closed at the end of the scope.
class End {
 public:
  End() = default;
  End(Socket socket, int rank, const Setup& setup)
      : End(over_rdma()
                ? connect_rdma(std::move(socket), setup.pool_bytes, {}, rank == 0, patiently())
                      .transport
                : connect_shm(std::move(socket), setup.pool_bytes, rank == 0, patiently()),
            {rank, 1 - rank, setup.backlog_bytes}, setup.verify) {}
  End(std::unique_ptr<Transport> transport, const ChannelOptions& options, bool verify = false)
      : channel(std::make_shared<Channel>(options)) {
    channel->attach(std::move(transport), verify);
  }
  End(End&&) = default;
  End& operator=(End&&) = default;
  ~End() {
    if (channel) failure_of([&] { channel->close(Deadline(0)); });
  }

  Channel* operator->() const { return channel.get(); }

  void send(Bytes bytes, std::int64_t tag = 0, const Deadline& deadline = patiently()) const {
    channel->run(sending(std::move(bytes), tag), deadline);
  }
  std::shared_ptr<Send> isend(Bytes bytes, std::int64_t tag = 0) const {
    auto send = sending(std::move(bytes), tag);
    channel->start(send);
    return send;
  }
  std::shared_ptr<Receive> take(std::int64_t tag = 0,
                                const Deadline& deadline = patiently()) const {
    auto receive = receiving(tag);
    channel->run(receive, deadline);
    return receive;
  }
  Bytes recv(std::int64_t tag = 0, const Deadline& deadline = patiently()) const {
    return bytes_of(*take(tag, deadline));
  }

  std::shared_ptr<Channel> channel;
};

inline Secrets secrets_of(int rank) {
  Secrets secrets{};
  secrets.ours.fill(static_cast<std::uint8_t>(1 + rank));
  secrets.theirs.fill(static_cast<std::uint8_t>(2 - rank));
  return secrets;
}

inline Listener listen_locally() {
  static std::atomic<int> count{0};
  const std::string name =
      "shm_tensor.test." + std::to_string(::getpid()) + "." + std::to_string(++count);
  return Listener(over_rdma() ? ServerSocket::on_ip("127.0.0.1")
                              : ServerSocket::on_abstract_name(name));
}

inline End answer(Listener& listener, const Setup& setup) {
  auto socket = listener.admit(secrets_of(0), patiently());
  if (!socket) throw Error(Fault::kTimeout, "nobody called");
  return {std::move(*socket), 0, setup};
}

inline End call(const Address& address, const Setup& setup) {
  Socket socket = call_listener(address, secrets_of(1), patiently());
  await_admission(socket, secrets_of(1), patiently());
  return {std::move(socket), 1, setup};
}

struct Pair {
  explicit Pair(const Setup& setup = {}) {
    Listener listener = listen_locally();
    auto other = std::async(std::launch::async, call, listener.address(), setup);
    a = answer(listener, setup);
    b = other.get();
  }
  End a;
  End b;
};

// Rank 1 in a process of its own. It exits with 0 if `body` returns.
class Child {
 public:
  template <typename Body>
  explicit Child(const Body& body) : pid_(::fork()) {
    if (pid_ != 0) return;
    try {
      body();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "child: %s\n", error.what());
      ::_exit(1);
    }
    ::_exit(0);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (pid_ > 0) kill();
  }

  void kill() {
    ::kill(pid_, SIGKILL);
    ::waitpid(std::exchange(pid_, 0), nullptr, 0);
  }
  void stop() const {
    ::kill(pid_, SIGSTOP);
    ::waitpid(pid_, nullptr, WUNTRACED);
  }
  void resume() const { ::kill(pid_, SIGCONT); }
  bool succeeded() {
    int status = -1;
    for (const Deadline deadline = patiently(); !deadline.expired(); sleep_ms(5)) {
      if (::waitpid(pid_, &status, WNOHANG) != pid_) continue;
      pid_ = 0;
      break;
    }
    return status == 0;
  }

 private:
  pid_t pid_;
};

inline bool mentions(const Error& error, const char* text) {
  return std::strstr(error.what(), text) != nullptr;
}

}  // namespace shm_tensor::testing
