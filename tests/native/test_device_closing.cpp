// How a device link ends. The stand-in for CUDA aborts if an export dies before its import.

#include "gpu_pair.h"

namespace shm_tensor::testing {
TEST_SUITE_BEGIN("device");

TEST_CASE("whichever side closes first frees its memory at once") {
  for (const bool sender_is_first : {true, false}) {
    GpuPair gpus;
    gpus.shake_hands();
    for (const GpuRank* rank :
         {sender_is_first ? &gpus.a : &gpus.b, sender_is_first ? &gpus.b : &gpus.a}) {
      rank->close();
      CHECK(rank->allocations() == 0);
    }
  }
}

TEST_CASE("both sides may close at once, with tensors going both ways") {
  for (int round = 0; round < 20; ++round) {
    GpuPair gpus;
    for (int i = 0; i < round % 5; ++i) {
      REQUIRE(gpus.arrives(1000, i));
      gpus.b.send(gpus.b.filled(1000, i));
      gpus.a.recv(1000);
    }
    auto other = std::async(std::launch::async, [&] { gpus.b.close(); });
    gpus.a.close();
    other.get();
    CHECK(eventually([&] { return gpus.a.allocations() + gpus.b.allocations() == 0; }));
  }
}

TEST_CASE("tensors can be received after their sender has closed and freed its pool") {
  GpuPair gpus;
  gpus.shake_hands();
  for (int i = 0; i < 3; ++i) gpus.a.send(gpus.a.filled(9000, i));
  gpus.a.close();
  CHECK(gpus.a.allocations() == 0);
  for (int i = 0; i < 3; ++i) CHECK(gpus.b.holds(gpus.b.recv(9000), i));
}

TEST_CASE("a full backlog does not hold up the tensors that a closing sender resends") {
  GpuSetup setup;
  setup.backlog_bytes = 0;
  GpuPair gpus(setup);
  gpus.shake_hands();
  gpus.a.send(gpus.a.filled(90000, 1));
  // These leave room for the notice of closing, and none for the tensor.
  gpus.a.end.send(pattern(2 * kMiB - 65536, 2), 7);
  gpus.a.end.send(pattern(kStagingBytes, 3), 7);
  gpus.a.close();
  CHECK(gpus.b.holds(gpus.b.recv(90000), 1));
}

TEST_CASE("a sender's close waits for the copies that the peer has queued") {
  GpuPair gpus;
  gpus.shake_hands();
  const auto finish_kernel = gpus.b.hold_stream();
  gpus.a.send(gpus.a.filled(9000, 1));
  const GpuTensor got = gpus.b.recv(9000);
  // As at exit, when the memory is left to the end of the process.
  auto closing = std::async(std::launch::async, [&] { gpus.a.link->close(patiently()); });
  CHECK(closing.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout);
  finish_kernel();
  closing.get();
  CHECK(gpus.b.holds(got, 1));
}

TEST_CASE("a receiver's close waits for its own copies") {
  GpuSetup setup;
  SUBCASE("from the peer's pool") {}
  SUBCASE("from the host") { setup.why_no_ipc = "staged on purpose"; }
  GpuPair gpus(setup);
  gpus.shake_hands();
  gpus.b.hold_stream();
  gpus.a.send(gpus.a.filled(9000, 1));
  gpus.b.recv(9000);
  CHECK(mentions(failure_of([&] { gpus.b.close(0.2); }), "still had copies queued"));
}

TEST_CASE("a peer that cannot close its imports in time leaves the pool allocated") {
  GpuPair gpus;
  gpus.shake_hands();
  gpus.b.use_new_stream();
  gpus.b.hold_stream();  // Closing an import waits for the whole GPU.
  gpus.a.close(0.4);
  // The close ran out of time, so the staging buffers are still being freed.
  REQUIRE(eventually([&] { return gpus.a.allocations() <= 1; }));
  CHECK(gpus.a.allocations() == 1);
}

TEST_CASE("a close that times out behind a stuck GPU frees the pools once that goes on") {
  GpuPair gpus;
  gpus.shake_hands();
  const auto finish_kernel = gpus.b.hold_stream();
  gpus.a.send(gpus.a.filled(9000, 1));
  const GpuTensor got = gpus.b.recv(9000);
  CHECK(failure_of([&] { gpus.a.close(0.2); }).fault() == Fault::kTimeout);
  sleep_ms(50);
  CHECK(gpus.a.allocations() >= 1);
  finish_kernel();
  CHECK(gpus.b.holds(got, 1));
  CHECK(eventually([&] { return gpus.a.allocations() == 0; }));
}

TEST_CASE("an abort frees the pool too, after the peer has closed its import") {
  GpuPair gpus;
  gpus.shake_hands();
  gpus.a.end->abort();
  gpus.a.link->free_memory(patiently());
  CHECK(gpus.a.allocations() == 0);
}

TEST_CASE("an import stays open while the read of its pattern is queued") {
  GpuPair gpus({false, "", true});
  gpus.a.send(gpus.a.filled(9000, 1));
  REQUIRE(eventually([&] {
    gpus.b.end->try_receive({77}, patiently());  // Reads what has come.
    return gpus.b.end->has_message(kDeviceOfferTag);
  }));
  const auto finish_kernel = gpus.b.hold_stream();
  const GpuTensor got = gpus.b.recv(9000);
  gpus.a.close(0.4);
  finish_kernel();
  CHECK(gpus.b.holds(got, 1));
}

TEST_CASE("a pool that the peer never opened is freed") {
  GpuPair gpus;
  gpus.a.send(gpus.a.filled(9000, 1));
  gpus.a.close();
  CHECK(gpus.a.allocations() == 0);
  CHECK(gpus.b.holds(gpus.b.recv(9000), 1));
}

TEST_CASE("after the peer has closed, nothing is allocated or sent through its events") {
  GpuPair gpus;
  gpus.shake_hands();
  REQUIRE(gpus.arrives(1000, 1));
  gpus.b.link->close(patiently());
  CHECK(!gpus.a.link->allocate(1000, gpus.a.stream));
  CHECK(gpus.a.isend(gpus.a.filled(1000, 2))->descriptor.placement == Placement::kDeviceStaged);
}

TEST_CASE("a pool tensor outlives its channel") {
  GpuPair gpus;
  gpus.shake_hands();
  Buffer block = gpus.a.link->allocate(1000, gpus.a.stream);
  gpus.a.close();
  CHECK(gpus.a.holds(gpus.a.fill(tensor_in(block, 1000), 1), 1));
  block.reset();
  CHECK(eventually([&] { return gpus.a.allocations() == 0; }));
}

TEST_CASE("a peer that dies before its GPU got to a send") {
  GpuPair gpus;
  gpus.shake_hands();
  bool frees_waiters = true;
  SUBCASE("leaves no stream waiting, if CUDA lets us record its events") {}
  SUBCASE("and otherwise leaves the host free") { frees_waiters = false; }
  gpus.b.process.records_imported_events = frees_waiters;
  gpus.a.hold_stream();
  for (int i = 0; i < 2; ++i) gpus.a.send(gpus.a.filled(100, i));
  gpus.b.recv(100);
  REQUIRE(!gpus.b.becomes_idle());
  gpus.cut_connection();
  REQUIRE(eventually([&] { return gpus.b.end->peer_died(); }));
  CHECK(failure_of([&] { gpus.b.recv(100); }).fault() == Fault::kPeerLost);
  if (frees_waiters) {
    CHECK(eventually([&] { return gpus.b.becomes_idle(); }));
  } else {
    CHECK(failure_of([&] { gpus.b.close(0.2); }).fault() == Fault::kTimeout);
  }
}

TEST_CASE("a sender that gives up closing behind a stuck kernel leaves no stream waiting") {
  GpuPair gpus;
  gpus.shake_hands();
  gpus.a.hold_stream();
  gpus.a.send(gpus.a.filled(100, 1));
  gpus.b.recv(100);
  CHECK(failure_of([&] { gpus.a.close(0.2); }).fault() == Fault::kTimeout);
  gpus.a.end->abort();
  CHECK(eventually([&] { return gpus.b.becomes_idle(); }));
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
