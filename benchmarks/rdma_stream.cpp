// Streams 1 MiB pool tensors between two processes over RDMA, and prints MiB/s.

#include <deque>

#include "pair.h"

using namespace shm_tensor;
using namespace shm_tensor::testing;

int main() try {
  constexpr int kMessages = 200;
  const Setup setup{32 * kMiB};
  ::setenv("TEST_TRANSPORT", "rdma", 1);
  Listener listener = listen_locally();
  Child receiver([&] {
    const End end = call(listener.address(), setup);
    for (int i = 0; i < kMessages; ++i) end.take();
    end.send({});
  });
  const End end = answer(listener, setup);

  const auto began = Clock::now();
  std::deque<std::shared_ptr<Send>> in_flight;
  for (int i = 0; i < kMessages; ++i) {
    if (in_flight.size() == 8) {
      end->wait(in_flight.front(), patiently());
      in_flight.pop_front();
    }
    Buffer tensor = end->allocate(kMiB);
    for (const Deadline deadline = patiently(); !tensor; tensor = end->allocate(kMiB)) {
      if (deadline.expired()) throw Error(Fault::kTimeout, "the pool stayed full");
      sleep_ms(1);
    }
    end->start(in_flight.emplace_back(sending(tensor, kMiB)));
  }
  end.recv();
  std::printf("%.1f\n", kMessages / std::chrono::duration<double>(Clock::now() - began).count());
  return receiver.succeeded() && end->stats().copies == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
