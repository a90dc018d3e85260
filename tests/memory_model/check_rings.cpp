// Checks the rings and the pool against the C++ memory model, which allows more reordering than Arm
// does. Then it weakens each ordering in turn, and requires that the check fails.

#include <cstdio>
#include <sstream>

#include "model.h"

namespace {

using namespace shm_tensor;

constexpr std::uint64_t kSlots = 2;
using Ends = RingEnds<kSlots>;

// How a rank waits: in a caller's spin, on the progress thread, or in a caller's sleep.
enum class Waiting { kSpin, kOnDoorbell, kOnFutex };
// Frames alone overrun the ring. Messages in the pool's one block overrun the pool.
enum class Traffic { kFrames, kBlocks };

struct Scenario {
  Traffic traffic;
  Waiting waiting[2];
} scenario;

struct Rank {
  Ends::Ring ring;
  rl::var<int> slots[kSlots];  // Stand for the bytes of the ring's frames.
  Ends ends;
  std::shared_ptr<Doorbell> bell = std::make_shared<Doorbell>();
  model::WaitQueue futex;
};

// Relacy does not align a test's members.
alignas(Rank) std::byte storage[2][sizeof(Rank)];
Rank* ranks[2];

void note_access(const void* address, bool is_write) {
  for (Rank* rank : ranks) {
    for (std::size_t slot = 0; slot < kSlots; ++slot) {
      const auto* const begin = &rank->ring.slots[slot];
      if (address < begin || address >= begin + 1) continue;
      if (is_write) rank->slots[slot]($) = 1;
      if (!is_write) rank->slots[slot]($).load();
    }
  }
}

// Waits as Channel does: it reads the epoch, arms the ring, looks once more and sleeps.
template <typename Step>
void wait_for(unsigned index, Step step) {
  Rank& rank = *ranks[index];
  Wakeup& callers = rank.ends.in->readers_callers;
  while (!step()) {
    if (scenario.waiting[index] == Waiting::kSpin) {
      rl::yield(1, $);
    } else if (scenario.waiting[index] == Waiting::kOnDoorbell) {
      rank.ends.arm(Interest::kEverything);
      if (step()) return;
      rank.bell->sleep();
    } else {
      const std::uint32_t epoch = callers.epoch();
      rank.ends.arm(Interest::kWakeCallers);
      if (step()) return;
      callers.sleep(epoch, {});
    }
  }
}

struct Exchange : rl::test_suite<Exchange, 2> {
  rl::var<std::int64_t> block;

  void before() {
    for (const int index : {0, 1}) ranks[index] = new (storage[index]) Rank;
    for (const int index : {0, 1}) {
      Ends& ends = ranks[index]->ends;
      ends.out = &ranks[index]->ring;
      ends.in = &ranks[1 - index]->ring;
      ends.peer_bell = ranks[1 - index]->bell;
    }
  }

  void after() {
    for (Rank* rank : ranks) rank->~Rank();
  }

  void thread(unsigned index) {
    Ends& ends = ranks[index]->ends;
    const auto post = [&](std::int64_t tag) {
      Frame frame;
      frame.tag = tag;
      wait_for(index, [&] { return ends.post(frame, false); });
    };
    const auto poll = [&](std::int64_t tag) {
      Frame frame;
      wait_for(index, [&] { return ends.poll(frame); });
      RL_ASSERT(frame.tag == tag);
    };
    const bool uses_pool = scenario.traffic == Traffic::kBlocks;
    for (std::int64_t tag = 1; tag <= (uses_pool ? 2 : 4); ++tag) {
      if (index == 0) {
        if (uses_pool) block($) = tag;
        post(tag);
        if (uses_pool) poll(tag);
      } else {
        poll(tag);
        if (uses_pool) RL_ASSERT(block($) == tag);
        if (uses_pool) post(tag);
      }
    }
  }
};

// Runs every scenario, and returns the first fault's description, or null.
const char* first_fault(bool print_history, unsigned long& executions) {
  constexpr Waiting kWays[] = {Waiting::kSpin, Waiting::kOnDoorbell, Waiting::kOnFutex};
  for (const Traffic traffic : {Traffic::kFrames, Traffic::kBlocks}) {
    for (const Waiting sender : kWays) {
      for (const Waiting receiver : kWays) {
        scenario = {traffic, {sender, receiver}};
        // Every execution with up to two preemptions, and then seeded ones with any number.
        for (const auto search : {rl::sched_bound, rl::sched_random}) {
          std::ostream nowhere(nullptr);
          rl::test_params run;
          run.search_type = search;
          run.context_bound = 2;
          run.iteration_count = 20'000;
          run.progress_stream = &nowhere;
          run.output_stream = &nowhere;
          const bool has_passed = rl::simulate<Exchange>(run);
          executions += run.stop_iteration;
          if (has_passed) continue;
          run.output_stream = &std::cout;
          if (print_history) rl::simulate<Exchange>(run);
          return rl::test_result_str(run.test_result);
        }
      }
    }
  }
  return nullptr;
}

}  // namespace

model::WaitQueue& queue_of_futex(const void* word) {
  return ranks[word == &ranks[0]->ring.readers_callers ? 0 : 1]->futex;
}

int main() {
  model::on_access = note_access;
  unsigned long executions = 0;
  if (first_fault(true, executions) != nullptr) return 1;
  std::printf("No race, lost frame or lost wake-up in %lu executions\n", executions);

  int unnoticed = 0;
  for (int line = 0; line < static_cast<int>(std::size(model::is_ordered_on)); ++line) {
    if (!model::is_ordered_on[line]) continue;
    model::weakened_line = line;
    const char* const fault = first_fault(false, executions);
    std::printf("With ring.h:%d relaxed: %s\n", line, fault != nullptr ? fault : "NOT NOTICED");
    unnoticed += fault == nullptr ? 1 : 0;
  }
  return unnoticed == 0 && model::weakened_line > 0 ? 0 : 1;
}
