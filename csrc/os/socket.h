#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "os/deadline.h"
#include "os/fd.h"

namespace shm_tensor {

// An abstract Unix socket (`host` is its name and `port` is 0), or a numeric IP address and port.
struct Address {
  std::string host;
  std::uint16_t port = 0;
};

// A connected stream socket. A closed connection throws kPeerLost.
class Socket {
 public:
  Socket() = default;
  explicit Socket(Fd fd) : fd_(std::move(fd)) {}

  // Connects. Throws kUnavailable if nobody listens at the address.
  static Socket dial(const Address& address, const Deadline& deadline);

  // Returns two connected Unix sockets.
  static std::pair<Fd, Fd> pair();

  void write(const void* data, std::size_t size, const Deadline& deadline) const;
  void read(void* data, std::size_t size, const Deadline& deadline) const;
  // Reads what has arrived, without blocking. Returns the number of bytes.
  std::size_t read_available(void* data, std::size_t size) const;

  void send_fd(const Fd& fd, const Deadline& deadline) const;
  Fd receive_fd(const Deadline& deadline) const;

  // Whether the other end of a Unix socket runs as another user. Always false for TCP.
  bool peer_is_other_user() const;
  // Tells the other end that we will write no more, as closing does. We can still hear from it.
  void hang_up() const;
  bool peer_hung_up() const;
  int fd() const { return fd_.get(); }

 private:
  void await(short events, const Deadline& deadline) const;

  Fd fd_;
};

class ServerSocket {
 public:
  static ServerSocket on_abstract_name(const std::string& name);
  // Listens on this one address, on a port that the kernel picks.
  static ServerSocket on_ip(const std::string& ip);

  // Returns a waiting connection, if there is one. Never blocks.
  std::optional<Socket> accept() const;
  const Address& address() const { return address_; }
  int fd() const { return fd_.get(); }

 private:
  ServerSocket(Fd fd, Address address) : fd_(std::move(fd)), address_(std::move(address)) {}

  Fd fd_;
  Address address_;
};

}  // namespace shm_tensor
