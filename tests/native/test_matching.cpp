// Which receive gets which message, when operations are withdrawn or shared between channels.

#include <doctest/doctest.h>

#include <random>

#include "channel/message.h"
#include "pair.h"

namespace shm_tensor::testing {
TEST_SUITE_BEGIN("conformance");

TEST_CASE("a message that is delivered or dropped never comes back") {
  using State = Message::State;
  for (const State last : {State::kDelivered, State::kDropped}) {
    Message message;
    CHECK_THROWS_AS(message.become(State::kDelivered), std::logic_error);
    message.become(State::kMatched);
    message.become(last);
    for (const State next : {State::kQueued, State::kThrottled, State::kPolled, State::kMatched}) {
      CHECK_THROWS_AS(message.become(next), std::logic_error);
    }
    CHECK(message.is(last));
  }
}

TEST_CASE("a receive that is withdrawn at any moment leaves its message whole") {
  const Pair pair({kMiB, 0, true});
  std::mt19937 random(1);
  for (int round = 0; round < (over_rdma() ? 4 : 40); ++round) {
    const Bytes bytes = pattern(round % 2 == 0 ? kMiB / 2 : 6 * kMiB, round);
    Bytes out(bytes.size());
    const auto receive = receiving(0, &out);
    pair.b->start(receive);
    auto sent = std::async(std::launch::async, [&] { pair.a.send(bytes); });
    sleep_ms(static_cast<double>(random() % 100) / 20.0);
    if (pair.b->withdraw(receive)) out = pair.b.recv();
    sent.get();
    CHECK(same(out, bytes));
  }
}

TEST_CASE("a withdrawn receive that is posted again keeps its place, unless it was overtaken") {
  const Pair pair;
  const auto first = receiving();
  const auto second = receiving();
  pair.b->start(first);
  pair.b->start(second);
  REQUIRE(pair.b->withdraw(first));
  for (const int seed : {1, 2}) pair.a.send(pattern(10, seed));
  const auto again = receiving();
  again->place = first->place;
  SUBCASE("at once") {
    pair.b->run(again, patiently());
    CHECK(same(bytes_of(*again), pattern(10, 1)));
  }
  SUBCASE("too late") {
    pair.b->wait(second, patiently());
    CHECK(same(bytes_of(*second), pattern(10, 1)));
    CHECK(mentions(failure_of([&] { pair.b->run(again, patiently()); }), "has taken its message"));
  }
}

TEST_CASE("a message that is given back goes to the next receive, before later ones") {
  const Pair pair({kMiB, kMiB, true});
  for (const int seed : {1, 2}) pair.a.send(pattern(1000, seed));
  pair.b->give_back(*pair.b.take());
  for (const int seed : {1, 2}) CHECK(same(pair.b.recv(), pattern(1000, seed)));
  CHECK(pair.b->stats().messages_received == 2);
}

TEST_CASE("of two messages that race for one claim, one is taken and the other stays") {
  const Pair pairs[2];
  // In one pair the peer is rank 0, and in the other rank 1.
  const End* const senders[] = {&pairs[0].a, &pairs[1].b};
  const End* const receivers[] = {&pairs[0].b, &pairs[1].a};
  for (int round = 0; round < (over_rdma() ? 10 : 200); ++round) {
    const auto claim = std::make_shared<Claim>();
    const std::shared_ptr<Receive> receives[] = {receiving(), receiving()};
    for (const int peer : {0, 1}) {
      receives[peer]->claim = claim;
      (*receivers[peer])->start(receives[peer]);
    }
    auto other = std::async(std::launch::async, [&] { senders[1]->send(pattern(64, round + 1)); });
    senders[0]->send(pattern(64, round));
    other.get();
    REQUIRE(claim->await(patiently()));
    const std::int64_t won = claim->source();
    (*receivers[won])->wait(receives[won], patiently());
    CHECK(same(bytes_of(*receives[won]), pattern(64, round + won)));
    CHECK(same(receivers[1 - won]->recv(), pattern(64, round + 1 - won)));
    (*receivers[1 - won])->withdraw(receives[1 - won]);
  }
}

TEST_CASE("a request for pieces that crosses the first chunk of its message begins that anew") {
  SharedState shared({});
  shared.attach(connect_shm_to_self(8 * kMiB, Reservation::kOnDemand));
  Sender sender(shared);
  sender.attach();
  const auto send = sending(Bytes(4 * kMiB), 5);
  sender.start(send);
  sender.step();
  sender.on_waiting(6, 0);
  sender.step();
  CHECK(send->route == Route::kBlock);
  sender.on_waiting(5, 0);
  sender.step();
  CHECK(send->route == Route::kPieces);

  std::vector<FrameKind> kinds;
  for (Frame frame; shared.transport->poll(frame);) kinds.push_back(frame.kind);
  using K = FrameKind;
  CHECK(kinds == std::vector{K::kBeginBlock, K::kData, K::kAbort, K::kBeginPieces, K::kData});
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
