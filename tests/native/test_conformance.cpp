// What every transport must do.

#include <doctest/doctest.h>

#include <map>
#include <random>

#include "pair.h"

namespace shm_tensor::testing {
TEST_SUITE_BEGIN("conformance");

TEST_CASE("messages of every size arrive whole, as a buffer and in out") {
  for (const bool verify : {false, true}) {
    const Pair pair({2 * kMiB, 64 * kMiB, verify});
    for (const std::size_t size :
         {0UL, 1UL, 63UL, 64UL, 4097UL, kMiB + 3, 2 * kMiB, 5 * kMiB + 1}) {
      CAPTURE(size);
      const Bytes bytes = pattern(size, size);
      pair.a.isend(bytes);
      CHECK(same(pair.b.recv(), bytes));

      Bytes out(size);
      const auto receive = receiving(0, &out);
      pair.a->start(receive);
      pair.b.send(bytes);
      pair.a->wait(receive, patiently());
      CHECK(same(out, bytes));
    }
  }
}

TEST_CASE(
    "a large message for a caller that is already waiting arrives, even if it gave up first") {
  const Pair pair({10 * kMiB, 64 * kMiB, true});
  Bytes out(9 * kMiB);
  for (const int seed : {1, 2}) {
    CHECK(failure_of([&] { pair.b->run(receiving(0, &out), Deadline(0.01)); }).fault() ==
          Fault::kTimeout);
    pair.a.send(pattern(10, seed), seed - 1);  // Once with its tag, and once with another.
    pair.a.isend(pattern(out.size(), seed));
    CHECK(same(pair.b.recv(seed - 1), pattern(10, seed)));
    pair.b->run(receiving(0, &out), patiently());
    CHECK(same(out, pattern(out.size(), seed)));
  }
}

TEST_CASE("a shape of 64 dimensions travels, and one of 65 is refused") {
  const Pair pair;
  const auto send = sending(pattern(6, 1));
  send->descriptor.shape.assign(kMaxDims, 1);
  send->descriptor.shape[8] = 2;
  send->descriptor.shape[63] = 3;
  pair.a->run(send, patiently());
  CHECK(pair.b.take()->descriptor.shape == send->descriptor.shape);

  const auto too_many = sending(pattern(1, 1));
  too_many->descriptor.shape.assign(kMaxDims + 1, 1);
  CHECK(failure_of([&] { pair.a->start(too_many); }).fault() == Fault::kInvalid);
}

TEST_CASE("a receiver that is doing something else holds up nobody") {
  const Pair pair;
  constexpr int kCount = 3000;  // More than any ring of frames, and more than the pool.
  for (int i = 0; i < kCount; ++i) pair.a.isend(pattern(1000, i), 1);
  pair.a.send(pattern(10, 7), 2);
  CHECK(same(pair.b.recv(2), pattern(10, 7)));
  int wrong = 0;
  for (int i = 0; i < kCount; ++i) wrong += same(pair.b.recv(1), pattern(1000, i)) ? 0 : 1;
  CHECK(wrong == 0);
}

TEST_CASE("both ends progress while nobody is in a call") {
  const Pair pair;
  Bytes out(6 * kMiB);
  const auto receive = receiving(0, &out);
  pair.b->start(receive);
  const auto send = pair.a.isend(pattern(out.size(), 3));
  for (const Deadline deadline = patiently(); !(send->done && receive->done); sleep_ms(1)) {
    REQUIRE(!deadline.expired());
  }
  CHECK(same(out, pattern(out.size(), 3)));
}

TEST_CASE("held views neither stall the sender nor change, even after close") {
  std::vector<std::shared_ptr<Receive>> held;
  {
    const Pair pair;
    for (int i = 0; i < 20; ++i) {
      pair.a.send(pattern(kMiB / 4, i));
      held.push_back(pair.b.take());
    }
    CHECK(pair.b->stats().copies == 14);  // Three quarters of the pool are six views.
  }
  for (int i = 0; i < 20; ++i) CHECK(same(bytes_of(*held[i]), pattern(kMiB / 4, i)));
}

TEST_CASE("a pool block is handed over without a copy, and comes back") {
  const Pair pair;
  for (int i = 0; i < 6; ++i) {
    Buffer block;
    for (const Deadline deadline = patiently(); !block; block = pair.a->allocate(2 * kMiB)) {
      REQUIRE(!deadline.expired());
    }
    std::memcpy(block.get(), pattern(2 * kMiB, i).data(), 2 * kMiB);
    CHECK(!pair.a->allocate(1));
    pair.a->run(sending(block, 2 * kMiB), patiently());
    CHECK(same(pair.b.recv(), pattern(2 * kMiB, i)));
  }
  CHECK(pair.a->stats().copies + pair.b->stats().copies == 0);
}

TEST_CASE("a wrong out leaves the message for the next receive") {
  const Pair pair;
  Bytes out(99);
  const auto wrong = receiving(0, &out);
  pair.b->start(wrong);
  pair.a.send(pattern(100, 1));
  CHECK(failure_of([&] { pair.b->wait(wrong, patiently()); }).fault() == Fault::kInvalid);
  CHECK(same(pair.b.recv(), pattern(100, 1)));
}

TEST_CASE("past the backlog the sender waits, both timeouts say why, and nothing is lost") {
  const Pair pair({kMiB, kMiB, false});
  const auto large = pair.a.isend(pattern(6 * kMiB, 1), 1);
  pair.a.isend(pattern(5, 2), 2);
  for (const Deadline deadline = patiently(); !deadline.expired();) {
    if (mentions(failure_of([&] { pair.a->wait(large, Deadline(0.1)); }), "backlog of 1 MiB"))
      break;
  }
  CHECK(mentions(failure_of([&] { pair.a->wait(large, Deadline(0.1)); }), "backlog of 1 MiB"));
  CHECK(mentions(failure_of([&] { pair.b.recv(2, Deadline(0.1)); }), "backlog of 1 MiB"));
  pair.b.send(pattern(3 * kMiB / 2, 3), 9, patiently());  // The other way is not affected.
  CHECK(same(pair.b.recv(1), pattern(6 * kMiB, 1)));
  CHECK(same(pair.b.recv(2), pattern(5, 2)));
}

TEST_CASE("a send that times out halfway is never delivered") {
  const Pair pair({kMiB, 0, false});
  CHECK(failure_of([&] { pair.a.send(pattern(9 * kMiB, 1), 0, Deadline(0.3)); }).fault() ==
        Fault::kTimeout);
  pair.a.isend(pattern(5 * kMiB, 2));
  CHECK(same(pair.b.recv(), pattern(5 * kMiB, 2)));
  CHECK(failure_of([&] { pair.b.recv(0, Deadline(0.05)); }).fault() == Fault::kTimeout);
}

TEST_CASE("polling gets a message that is larger than the backlog") {
  const Pair pair({kMiB, 0, false});
  pair.a.isend(pattern(6 * kMiB, 1));
  std::shared_ptr<Receive> receive;
  for (const Deadline deadline = patiently(); !receive;
       receive = pair.b->try_receive({0}, deadline)) {
    REQUIRE(!deadline.expired());
  }
  CHECK(same(bytes_of(*receive), pattern(6 * kMiB, 1)));
}

TEST_CASE("verify notices a byte that changed in the pool, and the channel goes on") {
  const Pair pair({2 * kMiB, 0, true});
  pair.a.send(pattern(1000, 1), 1);
  pair.a.send(pattern(1000, 2), 2);
  CHECK(same(pair.b.recv(2), pattern(1000, 2)));
  pair.b->outbox_and_inbox().second.bytes.get()[999] ^= std::byte{1};
  CHECK(failure_of([&] { pair.b.recv(1); }).fault() == Fault::kIntegrity);
  pair.a.send(pattern(1000, 3), 1);
  CHECK(same(pair.b.recv(1), pattern(1000, 3)));
}

TEST_CASE("close flushes, and the peer then hears that it was closed") {
  const Pair pair;
  for (int i = 0; i < 4; ++i) pair.a.isend(pattern(2 * kMiB, i));
  pair.a->close(patiently());
  pair.a->close(patiently());
  for (int i = 0; i < 4; ++i) CHECK(same(pair.b.recv(), pattern(2 * kMiB, i)));
  CHECK(mentions(failure_of([&] { pair.b.recv(); }), "rank 0 has closed the channel"));
  CHECK(failure_of([&] { pair.b.send({}); }).fault() == Fault::kPeerLost);
}

TEST_CASE("two ends that close with unsent messages do not wait for each other") {
  const Pair pair({kMiB, 0, false});
  pair.a.isend(pattern(6 * kMiB, 1));
  pair.b.isend(pattern(6 * kMiB, 2));
  auto other = std::async(std::launch::async,
                          [&] { return failure_of([&] { pair.b->close(patiently()); }); });
  // The slower one's send may not have left, and then it says so.
  CHECK(failure_of([&] { pair.a->close(patiently()); }).fault() != Fault::kTimeout);
  CHECK(other.get().fault() != Fault::kTimeout);
}

TEST_CASE("close ends another thread's wait") {
  const Pair pair;
  auto waiter = std::async(std::launch::async, [&] { return failure_of([&] { pair.a.recv(); }); });
  sleep_ms(20);
  pair.a->close(patiently());
  CHECK(mentions(waiter.get(), "closed"));
}

// Each thread has a tag, and mixes sizes, kinds of receive, pauses and timeouts.
int exchange_at_random(const End& end, std::int64_t tag, int rounds, unsigned seed) {
  std::mt19937 sizes(tag);
  std::mt19937 habits(seed);
  std::vector<std::shared_ptr<Receive>> held(4);
  int wrong = 0;
  for (int i = 0; i < rounds; ++i) {
    const std::size_t size = sizes() % (sizes() % 16 == 0 ? 3 * kMiB : 20'000);
    const Bytes bytes = pattern(size, tag * 100'000 + i);
    end.isend(bytes, tag);
    if (habits() % 8 == 0) sleep_ms(0.5);
    Bytes out(size);
    for (const Deadline deadline = patiently(); !deadline.expired();) {
      const auto receive = receiving(tag, habits() % 2 == 0 ? &out : nullptr);
      const Error error =
          failure_of([&] { end->run(receive, Deadline(habits() % 2 == 0 ? 0 : 60)); });
      if (error.fault() == Fault::kTimeout) continue;
      if (receive->arrival.payload) out = bytes_of(*receive);
      held[habits() % held.size()] = receive;
      break;
    }
    wrong += same(out, bytes) ? 0 : 1;
  }
  return wrong;
}

TEST_CASE("several threads share a channel") {
  const Pair pair({2 * kMiB, 256 * kMiB, true});
  std::vector<std::future<int>> threads(6);
  for (unsigned seed = 0; seed < threads.size(); ++seed) {
    threads[seed] = std::async(std::launch::async, exchange_at_random,
                               std::cref(seed % 2 == 0 ? pair.a : pair.b), seed / 2,
                               over_rdma() ? 60 : 400, seed);
  }
  for (auto& thread : threads) CHECK(thread.get() == 0);
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
