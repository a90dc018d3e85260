// A channel that is used before it has a transport.

#include <doctest/doctest.h>

#include "pair.h"

namespace shm_tensor::testing {
namespace {

End connecting() {
  End end;
  end.channel = std::make_shared<Channel>(ChannelOptions{0, 0});
  return end;
}

void attach_to_self(const End& end) {
  end->attach(connect_shm_to_self(kMiB, Reservation::kOnDemand), true);
}

}  // namespace
TEST_SUITE_BEGIN("connecting");

TEST_CASE("operations keep their order, whenever the handshake ends") {
  for (int round = 0; round < 40; ++round) {
    const End end = connecting();
    auto handshake = std::async(std::launch::async, [&] {
      sleep_ms(round * 0.05);
      attach_to_self(end);
    });
    auto received = std::async(std::launch::async, [&] {
      bool is_intact = true;
      for (int i = 0; i < 30; ++i) is_intact &= same(end.recv(), pattern(i * i * 100, i));
      return is_intact;
    });
    for (int i = 0; i < 30; ++i) end.isend(pattern(i * i * 100, i));
    end->wait_connected(patiently());
    handshake.get();
    CHECK(received.get());
    CHECK(end->snapshot().history.size() == 60);
  }
}

TEST_CASE("a call that times out before the handshake is withdrawn, and says who is missing") {
  const End end = connecting();
  CHECK(mentions(failure_of([&] { end.send(pattern(10, 1), 0, Deadline(0.01)); }), "has not come"));
  CHECK(mentions(failure_of([&] { end.recv(0, Deadline(0.01)); }), "has not come"));
  attach_to_self(end);
  end.send(pattern(10, 2));
  CHECK(same(end.recv(), pattern(10, 2)));
}

TEST_CASE("a failed handshake ends the waits, and fails later operations too") {
  const End end = connecting();
  auto waiting = std::async(std::launch::async, [&] { return failure_of([&] { end.recv(); }); });
  sleep_ms(10);
  end->fail({Fault::kPeerLost, "it gave up"});
  CHECK(mentions(waiting.get(), "it gave up"));
  CHECK(mentions(failure_of([&] { end->wait_connected(patiently()); }), "it gave up"));
  end.isend(pattern(10, 1));
  CHECK(mentions(failure_of([&] { end->close(patiently()); }), "tensors unsent"));
}

TEST_CASE("a channel that was closed meanwhile takes no transport") {
  const End end = connecting();
  end->close(Deadline(0));
  CHECK(mentions(failure_of([&] { attach_to_self(end); }), "closed"));
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
