// What every transport must do when the peer, a real process, misbehaves.

#include <dirent.h>
#include <doctest/doctest.h>
#include <sys/resource.h>

#include <fstream>
#include <random>

#include "pair.h"

namespace shm_tensor::testing {
namespace {

std::size_t size_of_message(int index) {
  return index % 4 == 3 ? 3 * kMiB : 100 + index * 997 % 90'000;
}

std::size_t entries_in(const char* folder) {
  std::size_t count = 0;
  DIR* listing = ::opendir(folder);
  if (listing == nullptr) throw_errno("list a folder");
  while (::readdir(listing) != nullptr) ++count;
  ::closedir(listing);
  return count;
}

std::size_t pools_mapped() {
  std::ifstream maps("/proc/self/maps");
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.find("memfd:shm_tensor") != std::string::npos ? 1 : 0;
  }
  return count;
}

}  // namespace
TEST_SUITE_BEGIN("faults");

TEST_CASE("a killed sender's whole messages arrive, a partial one does not, and then it is lost") {
  const int rounds = std::stoi(variable_or("TEST_KILL_ROUNDS", "8"));
  std::mt19937 random(1);
  for (int round = 0; round < rounds; ++round) {
    const Buffer tally = Region::create(4096)->bytes();
    auto& sent = *new (tally.get()) std::atomic<int>(0);
    Listener listener = listen_locally();
    Child child([&] {
      const End end = call(listener.address(), {});
      for (int i = 0;; sent = ++i) end.send(pattern(size_of_message(i), i));
    });
    const End end = answer(listener, {});
    int received = 0;
    const auto receive_next = [&] {
      REQUIRE(same(end.recv(), pattern(size_of_message(received), received)));
      ++received;
    };
    for (unsigned early = random() % 6; early > 0; --early) receive_next();
    sleep_ms(static_cast<double>(random() % 100) / (over_rdma() ? 1.0 : 20.0));
    child.kill();
    const Error error = failure_of([&] {
      while (true) receive_next();
    });
    CHECK(error.fault() == Fault::kPeerLost);
    CHECK(received >= sent);
    CHECK(received <= sent + 1);
  }
}

TEST_CASE("a killed receiver fails the sender's pending and later sends") {
  Listener listener = listen_locally();
  const Setup setup{kMiB, 0, false};
  Child child([&] {
    const End end = call(listener.address(), setup);
    ::pause();
  });
  const End end = answer(listener, setup);
  const auto pending = end.isend(pattern(8 * kMiB, 1));
  child.kill();
  CHECK(failure_of([&] { end->wait(pending, patiently()); }).fault() == Fault::kPeerLost);
  CHECK(mentions(failure_of([&] { end.send({}, 5); }), "rank 0, sending to rank 1 with tag 5"));
}

TEST_CASE("a peer that dies in the handshake is lost") {
  Listener listener = listen_locally();
  const Child child([&] {
    const Socket socket = call_listener(listener.address(), secrets_of(1), patiently());
    await_admission(socket, secrets_of(1), patiently());
    exchange(socket, PoolInfo{kMiB}, patiently());
  });
  CHECK(failure_of([&] { answer(listener, {}); }).fault() == Fault::kPeerLost);
}

TEST_CASE("a stopped peer gives timeouts, and the channel carries on when it resumes") {
  Listener listener = listen_locally();
  Child child([&] {
    const End end = call(listener.address(), {});
    for (int i = 0; i < 2; ++i) end.send(end.recv());
    end->close(patiently());
  });
  const End end = answer(listener, {});
  end.send(pattern(10, 0));
  CHECK(same(end.recv(), pattern(10, 0)));
  child.stop();
  CHECK(failure_of([&] { end.recv(0, Deadline(0.2)); }).fault() == Fault::kTimeout);
  CHECK(failure_of([&] { end.send(pattern(8 * kMiB, 1), 0, Deadline(0.5)); }).fault() ==
        Fault::kTimeout);
  child.resume();
  end.send(pattern(8 * kMiB, 2));
  CHECK(same(end.recv(), pattern(8 * kMiB, 2)));
  CHECK(child.succeeded());
}

TEST_CASE("a late peer that receives slowly gets everything once") {
  constexpr int kCount = 1500;
  Listener listener = listen_locally();
  Child child([&] {
    sleep_ms(500);
    const End end = call(listener.address(), {});
    for (int i = 0; i < kCount; ++i) {
      if (i % 500 == 0) sleep_ms(200);
      if (!same(end.recv(), pattern(200, i))) throw Error(Fault::kIntegrity, "wrong message");
    }
    if (failure_of([&] { end.recv(); }).fault() != Fault::kPeerLost) ::_exit(1);
  });
  const End end = answer(listener, {});
  for (int i = 0; i < kCount; ++i) end.isend(pattern(200, i));
  end->close(patiently());
  CHECK(child.succeeded());
}

TEST_CASE("closed channels leave no descriptor, thread or mapping") {
  const auto census = [] {
    return std::array{entries_in("/proc/self/fd"), entries_in("/proc/self/task"), pools_mapped()};
  };
  const std::size_t pools = pools_mapped();
  const auto use_one = [&] {
    const Pair pair;
    pair.a.send(pattern(100, 1));
    pair.a.send(pattern(100, 2));
    pair.b.recv();
    CHECK(pools_mapped() == pools + 4);
  };
  use_one();     // Libraries open things once.
  sleep_ms(50);  // A joined thread stays listed for a moment.
  const auto before = census();
  for (int i = 0; i < 3; ++i) use_one();
  sleep_ms(50);
  CHECK(census() == before);
  CHECK(pools_mapped() == pools);
}

TEST_SUITE_END();

// Root is exempt from the limit, so `make test-rdma` asks for this suite as another user.
TEST_CASE("too low a memlock limit says how much is needed and how to raise it" *
          doctest::test_suite("memlock") * doctest::skip()) {
  Listener listener = listen_locally();
  Child child([&] {
    const rlimit low{2 * kMiB, 2 * kMiB};
    ::setrlimit(RLIMIT_MEMLOCK, &low);
    const Error error = failure_of([&] { call(listener.address(), {}); });
    if (error.fault() != Fault::kUnavailable) throw Error(error);
  });
  const Error error = failure_of([&] { answer(listener, {}); });
  CHECK(mentions(error, "locks 13 MiB of memory, but the memlock limit is 2 MiB"));
  CHECK(mentions(error, "ulimit -l unlimited"));
  CHECK(child.succeeded());
}

}  // namespace shm_tensor::testing
