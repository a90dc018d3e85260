#include <doctest/doctest.h>

#include <map>

#include "pair.h"
#include "transport/relay/relay.h"

namespace shm_tensor::testing {
namespace {

// Two carriers with gloo's rule: a send ends only once the peer has posted its receive.
class Wire {
 public:
  class Side final : public Carrier {
   public:
    Side(Wire& wire, int rank) : wire_(wire), rank_(rank) {}
    Wait send(Buffer bytes, std::size_t size, int tag) override {
      return wire_.post({1 - rank_, tag}, true, std::move(bytes), size);
    }
    Wait receive(Buffer bytes, std::size_t size, int tag) override {
      return wire_.post({rank_, tag}, false, std::move(bytes), size);
    }
    void abort_sends() override {
      wire_.forgets_sends = false;
      wire_.cut();
    }

   private:
    Wire& wire_;
    int rank_;
  };

  void cut() {
    const std::lock_guard lock(mutex_);
    is_cut_ = true;
    changed_.notify_all();
  }

  // Cuts the wire as the next send is posted, and does not fail that send, as gloo may not.
  std::atomic<bool> forgets_sends{false};
  // Those that a caller's thread made, and how many of them had to wait for their receive.
  std::atomic<int> direct_sends{0};
  std::atomic<int> blocked_direct_sends{0};
  std::atomic<int> timeouts{0};

 private:
  struct Transfer {
    Buffer bytes;
    std::size_t size;
    bool is_done;
  };
  using Line = std::deque<std::shared_ptr<Transfer>>;

  Carrier::Wait post(std::pair<int, int> slot, bool is_send, Buffer bytes, std::size_t size) {
    const std::lock_guard lock(mutex_);
    const auto transfer = std::make_shared<Transfer>(Transfer{std::move(bytes), size, false});
    if (is_send && forgets_sends) {
      is_cut_ = true;
      changed_.notify_all();
    }
    auto& [sends, receives] = lines_[slot];
    (is_send ? sends : receives).push_back(transfer);
    if (!is_cut_ && !sends.empty() && !receives.empty()) {
      if (sends[0]->size > receives[0]->size) std::abort();
      std::memcpy(receives[0]->bytes.get(), sends[0]->bytes.get(), sends[0]->size);
      sends[0]->is_done = receives[0]->is_done = true;
      sends.pop_front();
      receives.pop_front();
      changed_.notify_all();
    }
    return
        [this, transfer, is_send, was_done = transfer->is_done](std::chrono::milliseconds limit) {
          std::unique_lock waiting(mutex_);
          const bool is_direct = limit < std::chrono::hours(1) && !is_cut_;
          direct_sends += is_direct ? 1 : 0;
          blocked_direct_sends += is_direct && !was_done ? 1 : 0;
          const auto has_ended = [&] {
            return transfer->is_done || (is_cut_ && !(is_send && forgets_sends));
          };
          if (!changed_.wait_for(waiting, limit, has_ended)) ++timeouts;
          if (!transfer->is_done) throw std::runtime_error("the wire is cut\nand more");
        };
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, std::pair<Line, Line>> lines_;
  bool is_cut_ = false;
};

struct RelayedPair {
  RelayedPair() {
    for (const int rank : {0, 1}) {
      const auto relay = std::make_shared<Relay>(kMiB, kMiB, Reservation::kOnDemand, Socket());
      ends[rank] = End(relay->transport(), {rank, 1 - rank, 64 * kMiB}, true);
      for (const auto carry : {&Relay::receive_loop, &Relay::send_loop}) {
        threads.emplace_back([this, relay, rank, carry] {
          Wire::Side side(wire, rank);
          ((*relay).*carry)(side);
        });
      }
    }
  }
  RelayedPair(const RelayedPair&) = delete;
  RelayedPair& operator=(const RelayedPair&) = delete;
  ~RelayedPair() {
    for (const End& end : ends) failure_of([&] { end->close(Deadline(1)); });
    wire.cut();
    for (std::thread& thread : threads) thread.join();
  }

  Wire wire;
  End ends[2];
  std::vector<std::thread> threads;
};

}  // namespace
TEST_SUITE_BEGIN("relay");

TEST_CASE("a caller sends small batches itself, and only those that cannot block") {
  RelayedPair pair;
  const auto message = [](std::uint64_t round) {
    constexpr std::size_t kSizes[] = {8, 4096, 4096, 100, 70'000, 4096, 0, 4096, 4096, 2 * kMiB};
    return pattern(kSizes[round % (round < 100 ? 10 : 9)], round);
  };
  const auto play = [&](int rank) {
    bool is_intact = true;
    for (std::uint64_t round = 0; round < 400;) {
      const std::uint64_t burst = round % 7 == 0 ? 12 : 1;
      for (std::uint64_t i = 0; i < burst; ++i) pair.ends[rank].send(message(round + i));
      for (std::uint64_t i = 0; i < burst; ++i) {
        is_intact &= same(pair.ends[rank].recv(), message(round++));
      }
    }
    return is_intact;
  };
  auto other = std::async(std::launch::async, play, 1);
  CHECK(play(0));
  CHECK(other.get());
  CHECK(pair.wire.direct_sends > 0);
  CHECK(pair.wire.blocked_direct_sends == 0);
}

TEST_CASE("a release that has no batch to ride with still arrives") {
  const RelayedPair pair;
  pair.ends[0].send(pattern(1000, 1));
  pair.ends[1].recv();
  CHECK(poll_until(patiently(), [&] { return pair.ends[0]->allocate(kMiB) != nullptr; }));
}

TEST_CASE("a carrier's failure is the peer's loss, in one line") {
  RelayedPair pair;
  pair.wire.cut();
  const Error error = failure_of([&] { pair.ends[0].recv(); });
  CHECK(error.fault() == Fault::kPeerLost);
  CHECK(mentions(error, "(the wire is cut)"));
}

TEST_CASE("a send that the failed carrier has forgotten does not hold up its caller") {
  RelayedPair pair;
  pair.ends[1].send(pattern(8, 1));  // Tells rank 0 that it may send on the caller's thread.
  pair.ends[0].recv();
  pair.wire.forgets_sends = true;
  const Error error = failure_of([&] {
    pair.ends[0].send(pattern(8, 2));
    pair.ends[0].recv();
  });
  CHECK(error.fault() == Fault::kPeerLost);
  CHECK(
      poll_until(Deadline(30), [&] { return !pair.wire.forgets_sends || pair.wire.timeouts > 0; }));
  CHECK(pair.wire.timeouts == 0);
  pair.wire.forgets_sends = false;
}

TEST_CASE("a loss that falls due just before a sleep keeps that sleep short") {
  Liveness liveness{Socket()};
  liveness.note({-1, POLLRDHUP, POLLRDHUP});
  REQUIRE(poll_until(patiently(), [&] { return liveness.loss().has_value(); }));
  constexpr std::chrono::seconds kLong(10);
  CHECK(liveness.limit(kLong) < kLong);
  CHECK(liveness.limit(kLong) == kLong);
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
