#include "os/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "os/error.h"

namespace shm_tensor {
namespace {

struct RawAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

RawAddress abstract_address(const std::string& name) {
  RawAddress raw;
  auto* address = reinterpret_cast<sockaddr_un*>(&raw.storage);
  if (name.size() >= sizeof address->sun_path) throw Error(Fault::kInvalid, "socket name too long");
  address->sun_family = AF_UNIX;
  name.copy(address->sun_path + 1, name.size());
  raw.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  return raw;
}

RawAddress ip_address(const std::string& ip, std::uint16_t port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (::getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw Error(Fault::kUnavailable, "'" + ip + "' is not an IP address");
  }
  RawAddress raw;
  raw.size = found->ai_addrlen;
  std::memcpy(&raw.storage, found->ai_addr, raw.size);
  ::freeaddrinfo(found);
  return raw;
}

Fd open_socket(int family) {
  Fd fd = Fd::open("create a socket", [family] {
    return ::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
  if (family == AF_UNIX) return fd;
  // Keepalives detect a vanished host within 15 s. Accepted sockets inherit these options.
  const int options[][3] = {{IPPROTO_TCP, TCP_NODELAY, 1},
                            {SOL_SOCKET, SO_KEEPALIVE, 1},
                            {IPPROTO_TCP, TCP_KEEPIDLE, 5},
                            {IPPROTO_TCP, TCP_KEEPINTVL, 2},
                            {IPPROTO_TCP, TCP_KEEPCNT, 5}};
  for (const auto& [level, name, value] : options) {
    if (::setsockopt(fd.get(), level, name, &value, sizeof value) != 0) {
      throw_errno("configure a socket");
    }
  }
  return fd;
}

Fd listen_on(RawAddress& raw, const std::string& where) {
  Fd fd = open_socket(raw.storage.ss_family);
  if (::bind(fd.get(), raw.get(), raw.size) != 0 || ::listen(fd.get(), SOMAXCONN) != 0) {
    throw_errno("listen on " + where, errno, Fault::kUnavailable);
  }
  return fd;
}

// Returns the byte count of a send() or recv(), or 0 for "try again". Otherwise throws kPeerLost.
std::size_t transferred(ssize_t result) {
  if (result > 0) return static_cast<std::size_t>(result);
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw Error(Fault::kPeerLost, "it went away during the handshake");
}

// One byte of data, with room for one descriptor beside it.
struct FdMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_LEN(sizeof(int))]{};
  msghdr header{nullptr, 0, &data, 1, control, sizeof control, 0};
  cmsghdr* rights() { return reinterpret_cast<cmsghdr*>(control); }
};

}  // namespace

Socket Socket::dial(const Address& address, const Deadline& deadline) {
  const bool local = address.port == 0;
  RawAddress raw = local ? abstract_address(address.host) : ip_address(address.host, address.port);
  Socket socket(open_socket(raw.storage.ss_family));
  int code = ::connect(socket.fd(), raw.get(), raw.size) == 0 ? 0 : errno;
  if (code == EINPROGRESS) {
    pollfd ready{socket.fd(), POLLOUT, 0};
    while (!poll_for(&ready, 1, deadline.slice()) && !deadline.expired()) {
      deadline.check_interrupt();
    }
    socklen_t size = sizeof code;
    code = ETIMEDOUT;
    if (ready.revents != 0) ::getsockopt(socket.fd(), SOL_SOCKET, SO_ERROR, &code, &size);
  }
  if (code != 0) {
    throw_errno(local ? "reach the peer's Unix socket (another host or network namespace)"
                      : "reach " + address.host + " port " + std::to_string(address.port),
                code, Fault::kUnavailable);
  }
  return socket;
}

void Socket::await(short events, const Deadline& deadline) const {
  pollfd ready{fd(), events, 0};
  while (!poll_for(&ready, 1, deadline.slice())) {
    if (deadline.expired()) throw Error(Fault::kTimeout, "it stopped answering in the handshake");
    deadline.check_interrupt();
  }
}

void Socket::write(const void* data, std::size_t size, const Deadline& deadline) const {
  for (std::size_t done = 0; done < size;) {
    await(POLLOUT, deadline);
    done +=
        transferred(::send(fd(), static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL));
  }
}

void Socket::read(void* data, std::size_t size, const Deadline& deadline) const {
  for (std::size_t done = 0; done < size;) {
    await(POLLIN, deadline);
    done += read_available(static_cast<char*>(data) + done, size - done);
  }
}

std::size_t Socket::read_available(void* data, std::size_t size) const {
  return transferred(::recv(fd(), data, size, 0));
}

std::pair<Fd, Fd> Socket::pair() {
  int ends[2];
  Fd one = Fd::open("create a socket", [&] {
    return ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? ends[0] : -1;
  });
  return {std::move(one), Fd::adopt([&] { return ends[1]; })};
}

void Socket::hang_up() const { ::shutdown(fd(), SHUT_WR); }

bool Socket::peer_hung_up() const {
  pollfd watched{fd(), POLLRDHUP, 0};
  return poll_for(&watched, 1, {});
}

void Socket::send_fd(const Fd& fd, const Deadline& deadline) const {
  FdMessage message;
  message.rights()->cmsg_len = sizeof message.control;
  message.rights()->cmsg_level = SOL_SOCKET;
  message.rights()->cmsg_type = SCM_RIGHTS;
  const int number = fd.get();
  std::memcpy(CMSG_DATA(message.rights()), &number, sizeof number);
  ssize_t sent = 0;
  do {
    await(POLLOUT, deadline);
    sent = ::sendmsg(fd_.get(), &message.header, MSG_NOSIGNAL);
    // Descriptors in flight count against the same limit as open ones.
    if (sent < 0 && errno == ETOOMANYREFS) throw_errno("pass a descriptor", EMFILE);
  } while (transferred(sent) == 0);
}

Fd Socket::receive_fd(const Deadline& deadline) const {
  await(POLLIN, deadline);
  FdMessage message;
  Fd received = Fd::adopt([&] {
    int number = -1;
    if (transferred(::recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC)) == 1 &&
        message.header.msg_controllen > 0 && message.rights()->cmsg_type == SCM_RIGHTS) {
      std::memcpy(&number, CMSG_DATA(message.rights()), sizeof number);
    }
    return number;
  });
  if (received) return received;
  // The kernel drops a descriptor that the table has no room for.
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) throw_errno("receive a descriptor", EMFILE);
  throw Error(Fault::kIntegrity, "the peer sent no descriptor");
}

bool Socket::peer_is_other_user() const {
  int family = 0;
  socklen_t size = sizeof family;
  if (::getsockopt(fd(), SOL_SOCKET, SO_DOMAIN, &family, &size) != 0) return true;
  if (family != AF_UNIX) return false;
  ucred peer{};
  size = sizeof peer;
  return ::getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != ::geteuid();
}

ServerSocket ServerSocket::on_abstract_name(const std::string& name) {
  RawAddress raw = abstract_address(name);
  return {listen_on(raw, "a Unix socket"), {name, 0}};
}

ServerSocket ServerSocket::on_ip(const std::string& ip) {
  RawAddress raw = ip_address(ip, 0);
  Fd fd = listen_on(raw, ip);
  if (::getsockname(fd.get(), raw.get(), &raw.size) != 0) throw_errno("read a socket's port");
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  return {std::move(fd), {ip, ntohs(reinterpret_cast<sockaddr_in*>(raw.get())->sin_port)}};
}

std::optional<Socket> ServerSocket::accept() const {
  Fd accepted =
      Fd::adopt([this] { return ::accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (accepted) return Socket(std::move(accepted));
  if (errno == EMFILE || errno == ENFILE) throw_errno("accept a connection");
  return std::nullopt;
}

}  // namespace shm_tensor
