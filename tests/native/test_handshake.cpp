#include <doctest/doctest.h>
#include <sys/mman.h>

#include "pair.h"

namespace shm_tensor::testing {
namespace {

// Whether the listener hangs up without a byte, which it must do before any fd or rkey.
bool is_turned_away(Listener& listener, const Socket& socket) {
  if (listener.admit(secrets_of(0), Deadline(0.1))) return false;
  char byte = 0;
  return failure_of([&] { socket.read(&byte, 1, Deadline(5)); }).fault() == Fault::kPeerLost;
}

void check_that_the_real_peer_gets_in(Listener& listener) {
  auto other = std::async(std::launch::async, call, listener.address(), Setup{});
  const End end = answer(listener, {});
  other.get().send(pattern(9, 1));
  CHECK(same(end.recv(), pattern(9, 1)));
}

}  // namespace
TEST_SUITE_BEGIN("handshake");

TEST_CASE("a wrong secret or protocol version is turned away") {
  Listener listener = listen_locally();
  Greeting wrong_secret{Greeting::kMagic, kProtocolVersion, secrets_of(0).ours};
  wrong_secret.secret.back() ^= 1;
  const Greeting wrong_version{Greeting::kMagic, kProtocolVersion + 1, secrets_of(0).ours};
  for (const Greeting& greeting : {wrong_secret, wrong_version}) {
    const Socket socket = Socket::dial(listener.address(), patiently());
    socket.write(&greeting, sizeof greeting, patiently());
    CHECK(is_turned_away(listener, socket));
  }
  check_that_the_real_peer_gets_in(listener);
}

TEST_CASE("callers that stay silent do not keep the real peer out") {
  Listener listener = listen_locally();
  std::vector<Socket> silent(100);
  for (Socket& socket : silent) socket = Socket::dial(listener.address(), patiently());
  check_that_the_real_peer_gets_in(listener);
}

TEST_CASE("another user is turned away, even with the secret" *
          doctest::skip(::geteuid() != 0 || over_rdma())) {
  Listener listener = listen_locally();
  Child child([&] {
    if (::setuid(65534) != 0) throw_errno("become nobody");
    const Socket socket = Socket::dial(listener.address(), patiently());
    const Greeting greeting{Greeting::kMagic, kProtocolVersion, secrets_of(0).ours};
    const Error error = failure_of([&] {
      char byte = 0;
      socket.write(&greeting, sizeof greeting, patiently());
      socket.read(&byte, 1, patiently());
    });
    if (error.fault() != Fault::kPeerLost) throw Error(error);
  });
  CHECK(!listener.admit(secrets_of(0), Deadline(1)));
  CHECK(child.succeeded());
  check_that_the_real_peer_gets_in(listener);
}

TEST_CASE("a listener that does not know the secret is not trusted") {
  Listener listener = listen_locally();
  const Socket socket = call_listener(listener.address(), secrets_of(1), patiently());
  const auto admitted = listener.admit({secrets_of(0).ours, {}}, patiently());
  CHECK(failure_of([&] { await_admission(socket, secrets_of(1), patiently()); }).fault() ==
        Fault::kIntegrity);
}

TEST_CASE("a pool that could shrink, or has another size, is not mapped") {
  const Fd unsealed = Fd::open("create", [] { return ::memfd_create("test", MFD_ALLOW_SEALING); });
  REQUIRE(::ftruncate(unsealed.get(), 4096) == 0);
  CHECK(failure_of([&] { Region::map(unsealed, 4096); }).fault() == Fault::kIntegrity);
  const auto sealed = Region::create(4096);
  CHECK(failure_of([&] { Region::map(sealed->fd(), 8192); }).fault() == Fault::kIntegrity);
  CHECK(Region::map(sealed->fd(), 4096));
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
