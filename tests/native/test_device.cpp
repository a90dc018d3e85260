// The order in which CUDA work is queued, on the stand-in for CUDA.

#include "gpu_pair.h"

namespace shm_tensor::testing {
TEST_SUITE_BEGIN("device");

TEST_CASE("the steady state neither allocates nor touches the host") {
  GpuPair gpus;
  CHECK(gpus.shake_hands() == "ipc");
  const auto costs = [&] {
    int sum = 0;
    for (const GpuRank* rank : {&gpus.a, &gpus.b}) {
      sum += rank->host_copies() + rank->calls("cuMemAlloc_v2") + rank->calls("cuMemHostAlloc");
    }
    return sum;
  };
  const int before = costs();
  for (int i = 0; i < 150; ++i) REQUIRE(gpus.arrives(50'000 + i, i));
  CHECK(costs() == before);
  CHECK(!gpus.a.link->newly_settled_route());
}

TEST_CASE("a send follows a slow producer, and neither host waits for it") {
  GpuPair gpus({false, "", true});
  gpus.shake_hands();
  const auto finish_kernel = gpus.a.hold_stream();
  gpus.a.send(gpus.a.filled(5000, 1));
  const GpuTensor got = gpus.b.recv(5000);
  CHECK(!gpus.b.becomes_idle());
  finish_kernel();
  CHECK(gpus.b.holds(got, 1));
}

TEST_CASE("a slow consumer gets every tensor, and never holds up the sender's streams") {
  GpuPair gpus;
  gpus.shake_hands();
  const auto finish_kernel = gpus.b.hold_stream();
  std::vector<GpuTensor> got;
  for (int i = 0; i < 150; ++i) {  // Past both the pool's bytes and its slots.
    const std::size_t size = i < 10 ? kMiB - std::size_t{90'000} * i : 1000;
    gpus.a.use_new_stream();
    gpus.a.send(gpus.a.filled(size, i));
    got.push_back(gpus.b.recv(size));
    REQUIRE(gpus.a.becomes_idle());
  }
  finish_kernel();
  for (int i = 0; i < 150; ++i) REQUIRE(gpus.b.holds(got[i], i));
}

TEST_CASE("a pool tensor is sent without a copy") {
  GpuPair gpus({true});
  gpus.shake_hands();
  const std::uint64_t before = gpus.a.end->stats().copies;
  for (int i = 0; i < 5; ++i) {
    Buffer block;
    REQUIRE(eventually([&] { return block = gpus.a.link->allocate(2 * kMiB, gpus.a.stream); }));
    gpus.a.isend(gpus.a.fill(tensor_in(block, 2 * kMiB), i));
    CHECK(gpus.b.holds(gpus.b.recv(2 * kMiB), i));
  }
  CHECK(gpus.a.end->stats().copies == before);
}

TEST_CASE("a dropped pool tensor's block is reused only after its stream's work on it") {
  GpuPair gpus;
  gpus.shake_hands();
  Buffer block;
  REQUIRE(eventually([&] { return block = gpus.a.link->allocate(2 * kMiB, gpus.a.stream); }));
  const auto finish_kernel = gpus.a.hold_stream();
  gpus.a.fill(tensor_in(block, 2 * kMiB), 1);
  block.reset();
  gpus.a.use_new_stream();
  gpus.a.send(gpus.a.filled(kMiB, 2));
  gpus.a.becomes_idle();
  finish_kernel();
  gpus.a.stream = nullptr;
  REQUIRE(gpus.a.becomes_idle());
  CHECK(gpus.b.holds(gpus.b.recv(kMiB), 2));
}

TEST_CASE("what the pool cannot hold goes through the host, in its place in the order") {
  GpuPair gpus({true});
  gpus.shake_hands();
  const int sizes[] = {kMiB, 7 * kMiB, 0, kMiB, kMiB, 10};
  for (const int size : sizes) gpus.a.send(gpus.a.filled(size, size));
  gpus.a.end.send(pattern(5, 5));
  for (const int size : sizes) CHECK(gpus.b.holds(gpus.b.recv(size), size));
  CHECK(same(gpus.b.end.recv(), pattern(5, 5)));
}

TEST_CASE("when IPC fails, tensors are staged and the route says why") {
  GpuPair gpus;
  std::string reason;
  SUBCASE("the handle does not open") {
    gpus.b.fail("cuIpcOpenMemHandle_v2", stand_in::kInvalidContext);
    reason = "staged: on the peer: CUDA cannot open the peer's pool";
  }
  SUBCASE("it opens, but the pattern is not there") {
    gpus.b.process.maps_the_wrong_memory = true;
    reason = "staged: on the peer: a test pattern arrived damaged";
  }
  SUBCASE("the GPUs cannot reach each other") {
    gpus.b.process.has_peer_access = false;
    reason = "staged: on the peer: the two GPUs have no peer access";
  }
  SUBCASE("the answer's events do not open") {
    gpus.a.fail("cuIpcOpenEventHandle", stand_in::kInvalidContext);
    reason = "staged: CUDA cannot open the peer's event";
  }
  SUBCASE("there is no room for the pool") {
    gpus.a.fail("cuMemAlloc_v2", cuda::kOutOfMemory);
    reason = "staged: CUDA cannot allocate 4 MiB (try a smaller pool_bytes): CUDA_ERROR_OUT_OF";
  }
  CHECK(gpus.shake_hands().substr(0, reason.size()) == reason);
  CHECK(gpus.arrives(kMiB + 5, 1));
  gpus.a.close();
  gpus.b.close();
  CHECK(eventually([&] { return gpus.a.allocations() + gpus.b.allocations() == 0; }));
}

TEST_CASE("a full GPU gets torch's cache back before IPC is given up") {
  GpuPair gpus;
  gpus.a.fail("cuMemAlloc_v2", cuda::kOutOfMemory, 1);
  CHECK(gpus.shake_hands() == "ipc");
  CHECK(gpus.a.caches_emptied == 1);
}

TEST_CASE("tensors are staged even if the pools cannot be pinned") {
  GpuPair gpus({false, "staged on purpose"});
  for (const GpuRank* rank : {&gpus.a, &gpus.b}) rank->fail("cuMemHostRegister_v2", 1);
  for (int i = 0; i < 4; ++i) CHECK(gpus.arrives(kMiB, i));
  CHECK(gpus.a.calls("cuMemHostAlloc") + gpus.b.calls("cuMemHostAlloc") <= 4);
}

TEST_CASE("a staged send waits for its producer without holding up other tags") {
  GpuPair gpus({false, "staged on purpose"});
  const auto finish_kernel = gpus.a.hold_stream();
  const auto send = gpus.a.isend(gpus.a.filled(5000, 1), 1);
  gpus.a.end.send(pattern(5, 2), 2);
  CHECK(same(gpus.b.end.recv(2), pattern(5, 2)));
  CHECK(mentions(failure_of([&] { gpus.a.end->wait(send, Deadline(0.02)); }),
                 "GPU has not finished"));
  finish_kernel();
  CHECK(gpus.b.holds(gpus.b.recv(5000, 1), 1));  // With nobody in a call on the sending side.
}

TEST_CASE("with one hardware queue, a send is not held up by the collective that follows it") {
  GpuSetup setup{false, "", true};
  std::size_t size = 5000;
  SUBCASE("the first tensor") {}
  SUBCASE("staged") { setup.why_no_ipc = "staged on purpose"; }
  SUBCASE("larger than the pool") { size = 7 * kMiB; }
  GpuPair gpus(setup);
  gpus.a.isend(gpus.a.filled(size, 1));
  gpus.a.hold_stream();  // The collective, which `b` joins only after its receive.
  CHECK(gpus.b.holds(gpus.b.recv(size, 0, Deadline(10)), 1));
}

TEST_CASE("staged bytes stay in the pool until a slow stream has read them") {
  GpuPair gpus({false, "staged on purpose"});
  const auto finish_kernel = gpus.b.hold_stream();
  std::vector<GpuTensor> got;
  for (int i = 0; i < 8; ++i) {
    gpus.a.send(gpus.a.filled(kMiB / 2, i));
    got.push_back(gpus.b.recv(kMiB / 2));
  }
  finish_kernel();
  for (int i = 0; i < 8; ++i) CHECK(gpus.b.holds(got[i], i));
}

TEST_CASE("the progress thread does not break another thread's graph capture") {
  GpuPair gpus({false, "staged on purpose"});
  const auto finish_kernel = gpus.a.hold_stream();
  gpus.a.isend(gpus.a.filled(5000, 1));
  stand_in::Stream* const capturing = gpus.a.inside([](auto& call) {
    stand_in::Stream& stream = call.new_stream();
    stream.capture = std::make_unique<stand_in::Capture>(stand_in::Capture{stand_in::kGlobal});
    return &stream;
  });
  finish_kernel();
  CHECK(gpus.b.holds(gpus.b.recv(5000), 1));
  CHECK(gpus.a.inside([&](auto&) { return !std::exchange(capturing->capture, {})->is_invalid; }));
}

TEST_CASE("verify notices a changed block") {
  GpuPair gpus({true});
  gpus.shake_hands();
  const Buffer block = gpus.a.link->allocate(100, gpus.a.stream);
  gpus.a.isend(tensor_in(block, 100));
  gpus.a.fill(tensor_in(block, 100), 1);
  REQUIRE(gpus.a.becomes_idle());
  CHECK(failure_of([&] { gpus.b.recv(100); }).fault() == Fault::kIntegrity);
  CHECK(gpus.arrives(100, 1));
}

TEST_CASE("a verified receive behind a stuck kernel times out") {
  GpuPair gpus({true});
  gpus.shake_hands();
  gpus.b.hold_stream();
  gpus.a.send(gpus.a.filled(100, 1));
  CHECK(mentions(failure_of([&] { gpus.b.recv(100, 0, Deadline(0.2)); }), "waiting for a GPU"));
}

TEST_CASE("a GPU without code in the build is named beside the built architectures") {
  GpuPair gpus({true});
  gpus.shake_hands();
  gpus.a.fail("kernel", cuda::kNoCodeForGpu);
  CHECK(mentions(failure_of([&] { gpus.a.send(gpus.a.filled(9, 1)); }),
                 "9.0, but shm-tensor was built for 7.5 8.0"));
}

TEST_CASE("a broken context fails a send by name") {
  GpuPair gpus;
  gpus.shake_hands();
  gpus.a.fail("*", stand_in::kIllegalAddress);
  CHECK(mentions(failure_of([&] { gpus.a.send(gpus.a.filled(9, 1)); }), "error 700"));
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
