// The order in which CUDA work is queued, against the stand-in driver.

#include <doctest/doctest.h>
#include <sys/socket.h>

#include "device/device_link.h"
#include "pair.h"
#include "stand_in_driver.h"

namespace shm_tensor::testing {
namespace {

cuda::Pointer address_of(const Bytes& bytes) {
  return reinterpret_cast<cuda::Pointer>(bytes.data());
}

struct GpuRank {
  GpuRank(const End& its_end, const std::string& why_no_ipc)
      : end(its_end),
        link(DeviceLink::open(end.channel,
                              std::make_shared<cuda::Gpu>(stand_in_driver(), 0,
                                                          cuda::Kernel{stand_in_kernel, "8.0 9.0"}),
                              why_no_ipc)),
        stream(stand_in->new_stream()) {}
  ~GpuRank() {
    failure_of([&] { link->close(Deadline(5), true); });
    failure_of([&] { end->close(Deadline(5)); });
  }

  std::shared_ptr<Send> isend(cuda::Pointer data, std::size_t size, std::int64_t tag = 0) const {
    auto send = sending(nullptr, size, tag);
    link->prepare(send, data, stream);
    end->start(send);
    return send;
  }
  void send(const Bytes& tensor) const {
    end->wait(isend(address_of(tensor), tensor.size()), patiently());
  }

  // As with a real GPU, `tensor` is filled only when the stream gets there.
  void recv(Bytes& tensor, std::int64_t tag = 0) const {
    const auto receive = receiving(tag);
    DeviceLink::Upload upload;
    end->run(receive, patiently(), [&](const Descriptor&, const Arrival& arrival) {
      link->upload(upload, arrival, address_of(tensor), stream);
    });
    link->deliver(*receive, upload, address_of(tensor), stream, patiently());
  }

  const End& end;
  std::shared_ptr<DeviceLink> link;
  cuda::Stream stream;
};

struct Gpus {
  explicit Gpus(bool verify = false, const std::string& why_no_ipc = "")
      : installed(stand_in = &gpu),
        pair({2 * kMiB, 64 * kMiB, verify}),
        a(pair.a, why_no_ipc),
        b(pair.b, "") {}

  bool arrives(std::size_t size, int seed) const {
    Bytes got(size);
    a.send(pattern(size, seed));
    b.recv(got);
    return same(got, pattern(size, seed));
  }

  // The first tensor is staged while the ranks shake hands.
  void shake_hands() const {
    REQUIRE(arrives(1000, 99));
    pair.b.send({}, 77);
    pair.a.recv(77);
  }

  StandInGpu gpu;
  StandInGpu* installed;
  Pair pair;
  GpuRank a;
  GpuRank b;
};

}  // namespace
TEST_SUITE_BEGIN("device");

TEST_CASE("the steady state neither allocates, synchronises nor touches the host") {
  Gpus gpus;
  gpus.shake_hands();
  CHECK(gpus.a.link->route() == "ipc");
  gpus.gpu.allocation_calls = gpus.gpu.synchronisations = gpus.gpu.host_copies = 0;
  for (int i = 0; i < 300; ++i) REQUIRE(gpus.arrives(50'000 + i, i));
  CHECK(gpus.gpu.allocation_calls + gpus.gpu.synchronisations + gpus.gpu.host_copies == 0);
}

TEST_CASE("a send follows a slow producer, and neither host waits for it") {
  Gpus gpus;
  gpus.shake_hands();
  Bytes tensor(5000);
  Bytes got(5000);
  const Bytes result = pattern(5000, 1);
  const auto finish_kernel = gpus.gpu.block(gpus.a.stream);
  gpus.gpu.copy(gpus.a.stream, tensor.data(), result.data(), result.size());
  gpus.a.send(tensor);
  gpus.b.recv(got);
  CHECK(!gpus.gpu.idle(gpus.b.stream));
  finish_kernel();
  CHECK(same(got, result));
}

TEST_CASE("a block is not reused before a slow consumer has read it, on any stream") {
  Gpus gpus;
  gpus.shake_hands();
  gpus.gpu.host_copies = 0;
  const auto finish_kernel = gpus.gpu.block(gpus.b.stream);
  std::deque<Bytes> sent;
  std::deque<Bytes> got;
  for (int i = 0; i < 300; ++i) {  // Past both the pool's bytes and its slots.
    const std::size_t size = i < 10 ? kMiB - std::size_t{90'000} * i : 1000;
    gpus.a.stream = gpus.gpu.new_stream();
    gpus.a.send(sent.emplace_back(pattern(size, i)));
    gpus.b.recv(got.emplace_back(size));
  }
  finish_kernel();
  CHECK(gpus.gpu.host_copies == 0);
  for (std::size_t i = 0; i < sent.size(); ++i) REQUIRE(same(got[i], sent[i]));
}

TEST_CASE("a pool tensor is sent without a copy") {
  Gpus gpus(true);
  gpus.shake_hands();
  const std::uint64_t before = gpus.pair.a->stats().copies;
  for (int i = 0; i < 5; ++i) {
    const Buffer block = gpus.a.link->allocate(2 * kMiB, gpus.a.stream);
    REQUIRE(block);
    std::memcpy(block.get(), pattern(2 * kMiB, i).data(), 2 * kMiB);
    gpus.a.isend(reinterpret_cast<cuda::Pointer>(block.get()), 2 * kMiB);
    Bytes got(2 * kMiB);
    gpus.b.recv(got);
    CHECK(same(got, pattern(2 * kMiB, i)));
  }
  CHECK(gpus.pair.a->stats().copies == before);
}

TEST_CASE("what the pool cannot hold goes through the host, in its place in the order") {
  Gpus gpus(true);
  gpus.shake_hands();
  const std::size_t sizes[] = {kMiB, 7 * kMiB, 0, kMiB, kMiB, 10};
  for (const std::size_t size : sizes) gpus.a.send(pattern(size, size));
  gpus.pair.a.send(pattern(5, 5));
  for (const std::size_t size : sizes) {
    Bytes got(size);
    gpus.b.recv(got);
    CHECK(same(got, pattern(size, size)));
  }
  CHECK(same(gpus.pair.b.recv(), pattern(5, 5)));
}

TEST_CASE("when IPC fails, tensors are staged and the route says why") {
  std::string reason;
  std::optional<Gpus> gpus;
  SUBCASE("the handle does not open") {
    gpus.emplace().gpu.ipc_opens = false;
    reason = "staged: on the peer: CUDA cannot open the peer's pool";
  }
  SUBCASE("it opens, but the pattern is not there") {
    gpus.emplace().gpu.ipc_maps_the_right_memory = false;
    reason = "staged: on the peer: a test pattern arrived damaged";
  }
  SUBCASE("the build has no CUDA code") {
    gpus.emplace(false, "no toolkit");
    reason = "staged: no toolkit";
  }
  gpus->shake_hands();
  CHECK(gpus->arrives(kMiB + 5, 1));
  CHECK(gpus->a.link->route().rfind(reason, 0) == 0);
}

TEST_CASE("a staged send waits for its producer without holding up other tags") {
  Gpus gpus(false, "staged on purpose");
  Bytes tensor(5000);
  const Bytes result = pattern(5000, 1);
  const auto finish_kernel = gpus.gpu.block(gpus.a.stream);
  gpus.gpu.copy(gpus.a.stream, tensor.data(), result.data(), result.size());
  const auto send = gpus.a.isend(address_of(tensor), tensor.size(), 1);
  gpus.pair.a.send(pattern(5, 2), 2);
  CHECK(same(gpus.pair.b.recv(2), pattern(5, 2)));
  CHECK(mentions(failure_of([&] { gpus.pair.a->wait(send, Deadline(0.02)); }),
                 "GPU has not finished"));
  finish_kernel();
  Bytes got(5000);
  gpus.b.recv(got, 1);  // With nobody in a call on the sending side.
  CHECK(same(got, result));
}

TEST_CASE("staged bytes stay in the pool until a slow stream has read them") {
  Gpus gpus(false, "staged on purpose");
  const auto finish_kernel = gpus.gpu.block(gpus.b.stream);
  std::deque<Bytes> got;
  for (int i = 0; i < 8; ++i) {
    gpus.a.send(pattern(kMiB / 2, i));
    gpus.b.recv(got.emplace_back(kMiB / 2));
  }
  finish_kernel();
  for (int i = 0; i < 8; ++i) CHECK(same(got[i], pattern(kMiB / 2, i)));
}

TEST_CASE("verify notices a changed block") {
  Gpus gpus(true);
  gpus.shake_hands();
  const Buffer block = gpus.a.link->allocate(100, gpus.a.stream);
  gpus.a.isend(reinterpret_cast<cuda::Pointer>(block.get()), 100);
  block.get()[99] ^= std::byte{1};
  Bytes got(100);
  CHECK(failure_of([&] { gpus.b.recv(got); }).fault() == Fault::kIntegrity);
  CHECK(gpus.arrives(100, 1));
}

TEST_CASE("a GPU without code in the build is named beside the built architectures") {
  Gpus gpus(true);
  gpus.shake_hands();
  gpus.gpu.has_code = false;
  CHECK(mentions(failure_of([&] { gpus.a.send(pattern(9, 1)); }),
                 "10.0, but shm-tensor was built for 8.0 9.0"));
}

TEST_CASE("tensors can be received after their sender has closed and freed its pool") {
  Gpus gpus;
  gpus.shake_hands();
  for (int i = 0; i < 3; ++i) gpus.a.send(pattern(9000, i));
  const std::size_t allocations = gpus.gpu.allocations.size();
  gpus.a.link->close(patiently(), true);
  gpus.pair.a->close(patiently());
  CHECK(gpus.gpu.allocations.size() == allocations - 1);
  for (int i = 0; i < 3; ++i) {
    Bytes got(9000);
    gpus.b.recv(got);
    CHECK(same(got, pattern(9000, i)));
  }
}

TEST_CASE("a sender that gives up closing behind a stuck kernel leaves no stream waiting") {
  Gpus gpus;
  gpus.shake_hands();
  const Bytes tensor = pattern(100, 1);
  Bytes got(100);
  gpus.gpu.block(gpus.a.stream);
  gpus.a.send(tensor);
  gpus.b.recv(got);
  CHECK(failure_of([&] { gpus.a.link->close(Deadline(0.2), true); }).fault() == Fault::kTimeout);
  gpus.pair.a->abort();
  for (const Deadline deadline(10); !gpus.gpu.idle(gpus.b.stream); sleep_ms(1)) {
    REQUIRE(!deadline.expired());
  }
}

TEST_CASE("a peer that dies before its GPU got to a send leaves no stream waiting") {
  StandInGpu gpu;
  stand_in = &gpu;
  Listener listener = listen_locally();
  int its_socket = -1;
  auto other = std::async(std::launch::async, [&] {
    Socket socket = call_listener(listener.address(), secrets_of(1), patiently());
    await_admission(socket, secrets_of(1), patiently());
    its_socket = socket.fd();
    return End(std::move(socket), 1, {});
  });
  const End survivor_end = answer(listener, {});
  const End victim_end = other.get();
  const Bytes tensor = pattern(100, 1);
  Bytes got(100);
  const GpuRank survivor(survivor_end, "");
  const GpuRank victim(victim_end, "");
  victim.send(tensor);
  survivor.recv(got);

  gpu.block(victim.stream);
  victim.send(tensor);
  victim.send(tensor);
  survivor.recv(got);
  REQUIRE(!gpu.idle(survivor.stream));
  ::shutdown(its_socket, SHUT_RDWR);  // All that the survivor sees of a death.
  for (const Deadline deadline(10); !gpu.idle(survivor.stream); sleep_ms(1)) {
    REQUIRE(!deadline.expired());
  }
  CHECK(failure_of([&] { survivor.recv(got); }).fault() == Fault::kPeerLost);
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
