#pragma once

#include <sched.h>

#include "os/deadline.h"

namespace shm_tensor {

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // On Neoverse cores `yield` takes no time.
#endif
}

// Busy-waits before a thread goes to sleep: it first spins, and then yields the core.
//
// A yield to an always busy process loses a whole time slice, whereas a sleeping thread runs as
// soon as it is woken. So after one such yield, the thread stops yielding for a while.
class Spinner {
 public:
  explicit Spinner(Clock::time_point now) : since_(now) {}

  // Spins or yields once. Returns false when the caller should sleep instead.
  bool pause(Clock::time_point now, bool peer_needs_this_core) const {
    const auto idle = now - since_;
    const bool is_crowded = now < crowded_until;
    if (idle < kPureSpin && !peer_needs_this_core && (is_crowded || !core_is_shared)) {
      cpu_relax();
      return true;
    }
    if (idle > kLongestSpin || is_crowded) return false;
    ::sched_yield();
    const Clock::time_point after = Clock::now();
    core_is_shared = after - now > kSlowYield;
    if (after - now > kTimeSlice) crowded_until = after + kCrowdedFor;
    return true;
  }

 private:
  static constexpr auto kPureSpin = std::chrono::microseconds(50);
  // Must exceed a sleeping peer's wake-up time, or two ranks keep putting each other to sleep.
  static constexpr auto kLongestSpin = std::chrono::microseconds(300);
  // A yield that takes this long has run another thread, such as another rank.
  static constexpr auto kSlowYield = std::chrono::microseconds(2);
  static constexpr auto kTimeSlice = std::chrono::microseconds(700);
  static constexpr auto kCrowdedFor = std::chrono::milliseconds(500);
  static inline thread_local bool core_is_shared = false;
  static inline thread_local Clock::time_point crowded_until = Clock::time_point::min();

  Clock::time_point since_;
};

}  // namespace shm_tensor
