#include <doctest/doctest.h>

#include "pair.h"
#include "trace/channel_trace.h"

namespace shm_tensor::testing {
namespace {

// Each tries the eager path, as the binding does, and returns whether it was taken.
bool send_either_way(const End& end, Bytes bytes, std::int64_t tag) {
  const auto size = static_cast<std::int64_t>(bytes.size());
  if (end->send_eagerly({{tag}, 0, 1, 1, &size, bytes.data(), bytes.size()})) return true;
  end.send(std::move(bytes), tag);
  return false;
}

bool receive_either_way(const End& end, Bytes& out, std::int64_t tag) {
  const auto size = static_cast<std::int64_t>(out.size());
  const EagerTensor tensor{{tag}, 0, 1, 1, &size, out.data(), out.size()};
  Clock::time_point began;
  auto outcome = end->receive_eagerly(tensor, &began);
  if (outcome == Channel::Eager::kNothingYet) {
    end->spin_for_frame();
    outcome = end->receive_eagerly(tensor, &began);
  }
  if (outcome == Channel::Eager::kDone) return true;
  end->run(receiving(tag, &out), patiently());
  return false;
}

}  // namespace
TEST_SUITE_BEGIN("eager");

TEST_CASE("an idle channel takes the eager path for as long as it is used") {
  if (over_rdma()) return;
  const Pair pair({64 << 10, kMiB, true});
  int eager_count = 0;
  for (std::uint64_t round = 0; round < 3000; ++round) {
    const Bytes sent = pattern(round % 2 == 0 ? 100 : 10'000, round);
    Bytes out(sent.size());
    eager_count += send_either_way(pair.a, sent, 1) ? 1 : 0;
    eager_count += receive_either_way(pair.b, out, 1) ? 1 : 0;
    REQUIRE(same(out, sent));
  }
  CHECK(eager_count > 5900);  // A progress thread may hold the mutex at the start.
  CHECK(pair.a->snapshot().history.back().message == 3000);
  CHECK(pair.b->snapshot().history.back().message == 3000);
}

TEST_CASE("threads mix both ways while their records are read") {
  const Pair pair;
  for (const End* end : {&pair.a, &pair.b}) {
    const auto records = std::make_shared<trace::ChannelTrace>(end->channel, "\"test\"");
    (*end)->set_observer(records);
  }
  const auto play = [](const End& end, bool serves, std::int64_t tag) {
    bool is_intact = true;
    for (std::uint64_t round = 0; round < 300; ++round) {
      const Bytes ball = pattern(1 + round * round % 300 * (round % 3 * 400 + 1), round + tag);
      Bytes out(ball.size());
      if (serves) send_either_way(end, ball, tag);
      receive_either_way(end, out, tag);
      is_intact &= same(out, ball);
      if (!serves) send_either_way(end, ball, tag);
      if (round % 50 == 0) end->request_dump(round + 1);
      if (round % 50 == 0) is_intact &= !end->snapshot().history.empty();
    }
    return is_intact;
  };
  std::vector<std::future<bool>> players;
  for (const std::int64_t tag : {0, 1}) {
    players.push_back(std::async(std::launch::async, play, std::cref(pair.a), true, tag));
    players.push_back(std::async(std::launch::async, play, std::cref(pair.b), false, tag));
  }
  for (auto& player : players) CHECK(player.get());
}

TEST_CASE("the general path takes over a message whose sender pauses between two chunks") {
  if (over_rdma()) return;
  const Pair pair;
  const Bytes sent = pattern(100'000, 1);
  std::atomic<std::size_t> ready{32 << 10};
  const auto send = sending(sent);
  send->bytes_ready = [&] { return ready.load(); };
  pair.a->start(send);

  Bytes out(sent.size());
  const auto size = static_cast<std::int64_t>(out.size());
  CHECK(pair.b->receive_eagerly({{0}, 0, 1, 1, &size, out.data(), out.size()}) ==
        Channel::Eager::kRefused);
  ready = sent.size();
  CHECK(same(pair.b.recv(), sent));
  pair.a->wait(send, patiently());
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
