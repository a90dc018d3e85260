#pragma once

#include <doctest/doctest.h>
#include <sys/socket.h>

#include "cuda_stand_in/driver.h"
#include "cuda_stand_in/memory.h"
#include "device/device_link.h"
#include "os/finally.h"
#include "pair.h"

// Two ranks with a GPU each, on the stand-in for CUDA.
namespace shm_tensor::testing {

inline const cuda::Driver& stand_in_driver() {
  static const cuda::Driver driver = [] {
    cuda::Driver table;
#define SHM_TENSOR_BIND(name, parameters) table.name = &cuda::name;
    SHM_TENSOR_CUDA_CALLS(SHM_TENSOR_BIND)
#undef SHM_TENSOR_BIND
    return table;
  }();
  return driver;
}

inline int stand_in_kernel(std::uint64_t to, std::uint64_t from, std::size_t size,
                           std::uint64_t sum, void* stream) {
  stand_in::Call call("kernel", stand_in::Call::kDriver);
  const int failure = call.injected_failure();
  return failure != 0 ? failure : queue_checksum(call, to, from, size, sum, stream);
}

template <typename Condition>
bool eventually(const Condition& condition) {
  return poll_until(Deadline(10), condition);
}

struct GpuSetup {
  bool verify = false;
  std::string why_no_ipc;
  bool has_one_queue = false;
  std::uint64_t backlog_bytes = 64 * kMiB;
};

struct GpuTensor {
  cuda::Pointer at;
  std::size_t size;
};

class GpuRank {
 public:
  GpuRank(const End& its_end, int ordinal, const GpuSetup& setup)
      : end(its_end), process(stand_in::enter_new_process()) {
    process.has_one_queue = setup.has_one_queue;
    gpu = std::make_shared<cuda::Gpu>(stand_in_driver(), ordinal,
                                      cuda::Kernel{stand_in_kernel, "7.5 8.0"},
                                      [this] { ++caches_emptied; });
    link = DeviceLink::open(end.channel, gpu, setup.why_no_ipc);
  }
  GpuRank(const GpuRank&) = delete;
  GpuRank& operator=(const GpuRank&) = delete;
  ~GpuRank() {
    for (const auto& gate : gates_) *gate = true;
    failure_of([&] { close(5); });
  }

  void close(double seconds = 20) const {
    double seconds_to_free = 0;
    const Finally finish{[&] {
      end->abort();
      link->free_memory(Deadline(seconds_to_free));
    }};
    link->close(Deadline(seconds));
    end->close(Deadline(seconds));
    seconds_to_free = seconds / 2;
  }

  // Runs `action` inside the stand-in, as this rank.
  template <typename Action>
  auto inside(const Action& action) const {
    const cuda::Gpu::Use use(*gpu);
    stand_in::Call call("test", stand_in::Call::kRuntime);
    return action(call);
  }

  void fail(const char* name, int code, int times = -1) const {
    inside([&](auto&) { process.failures[name] = {code, times}; });
  }
  int calls(const char* name) const {
    return inside([&](auto&) { return process.calls[name]; });
  }
  int host_copies() const { return calls("cuMemcpyDtoHAsync_v2") + calls("cuMemcpyHtoDAsync_v2"); }
  // Of the link's, not the test's.
  int allocations() const {
    return inside([&](auto&) { return process.allocations - static_cast<int>(tensors_.size()); });
  }

  void use_new_stream() {
    stream = inside([](auto& call) { return reinterpret_cast<cuda::Stream>(&call.new_stream()); });
  }
  void queue(stand_in::Step step) const {
    inside([&](auto& call) { call.stream(stream).push(std::move(step)); });
  }
  // Queues a kernel that runs until the result is called.
  std::function<void()> hold_stream() {
    const auto is_open = gates_.emplace_back(std::make_shared<std::atomic<bool>>(false));
    queue([is_open] { return is_open->load(); });
    return [is_open] { *is_open = true; };
  }
  // Lets the stream run as far as it can.
  bool becomes_idle() const {
    return inside([&](auto& call) { return call.stream(stream).last.try_to_pass(); });
  }

  GpuTensor empty(std::size_t size) {
    GpuTensor tensor{0, size};
    inside(
        [&](auto& call) { allocate(call, &tensor.at, size + 1, stand_in::Allocation::kDevice); });
    return tensors_.emplace_back(tensor);
  }
  // Queues a kernel that writes the pattern.
  GpuTensor fill(const GpuTensor& tensor, int seed) const {
    queue([to = span(tensor), bytes = pattern(tensor.size, seed)] {
      std::copy(bytes.begin(), bytes.end(), to.bytes);
      return true;
    });
    return tensor;
  }
  GpuTensor filled(std::size_t size, int seed) { return fill(empty(size), seed); }
  stand_in::Span span(const GpuTensor& tensor) const {
    return inside([&](auto& call) { return device_span(call, tensor.at, tensor.size); });
  }
  // Waits for the stream, and compares.
  bool holds(const GpuTensor& tensor, int seed) const {
    REQUIRE(eventually([&] { return becomes_idle(); }));
    const std::byte* const bytes = span(tensor).bytes;
    return same({bytes, bytes + tensor.size}, pattern(tensor.size, seed));
  }

  std::shared_ptr<Send> isend(const GpuTensor& tensor, std::int64_t tag = 0,
                              bool is_blocking = false) const {
    auto send = sending(nullptr, tensor.size, tag);
    link->prepare(send, tensor.at, stream, is_blocking);
    end->start(send);
    return send;
  }
  void send(const GpuTensor& tensor) const { end->wait(isend(tensor, 0, true), patiently()); }

  // As on a GPU, the result is filled only when the stream gets there.
  GpuTensor recv(std::size_t size, std::int64_t tag = 0, const Deadline& deadline = patiently()) {
    const GpuTensor tensor = empty(size);
    const auto receive = receiving(tag);
    DeviceLink::Delivery delivery;
    end->run(receive, deadline, [&](const Descriptor&, const Arrival& arrival) {
      link->upload(delivery, arrival, tensor.at, stream);
    });
    link->deliver(*receive, delivery, tensor.at, stream, deadline);
    return tensor;
  }

  const End& end;
  stand_in::Process& process;
  cuda::GpuPtr gpu;
  std::shared_ptr<DeviceLink> link;
  cuda::Stream stream = nullptr;  // The default stream, as in most programs.
  int caches_emptied = 0;

 private:
  std::vector<std::shared_ptr<std::atomic<bool>>> gates_;
  std::vector<GpuTensor> tensors_;
};

inline GpuTensor tensor_in(const Buffer& block, std::size_t size) {
  return {reinterpret_cast<cuda::Pointer>(block.get()), size};
}

// `a` sends and `b` receives.
class GpuPair {
 public:
  explicit GpuPair(const GpuSetup& setup = {})
      : ends_(connect({2 * kMiB, setup.backlog_bytes, setup.verify}, socket_of_a_)),
        a(ends_.first, 0, setup),
        b(ends_.second, 1, setup) {}

  bool arrives(std::size_t size, int seed) {
    a.send(a.filled(size, seed));
    return b.holds(b.recv(size), seed);
  }

  // Tensors are staged until the ranks have shaken hands. Returns the route.
  std::string shake_hands() {
    std::optional<std::string> route;
    REQUIRE(
        eventually([&] { return arrives(1000, 99) && (route = a.link->newly_settled_route()); }));
    return *route;
  }

  // All that the other rank sees of a death.
  void cut_connection() const { ::shutdown(socket_of_a_, SHUT_RDWR); }

 private:
  static std::pair<End, End> connect(const Setup& setup, int& socket_of_a) {
    Listener listener = listen_locally();
    auto other = std::async(std::launch::async, call, listener.address(), setup);
    auto socket = listener.admit(secrets_of(0), patiently());
    socket_of_a = socket->fd();
    End end(std::move(*socket), 0, setup);
    return {std::move(end), other.get()};
  }

  int socket_of_a_ = -1;
  std::pair<End, End> ends_;

 public:
  GpuRank a;
  GpuRank b;
};

}  // namespace shm_tensor::testing
