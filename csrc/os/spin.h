#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

#include "os/deadline.h"

namespace shm_tensor {

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// What a waiter does before it sleeps: spin, then offer its core to others.
//
// A process that is always busy takes such an offer for a whole time slice, while a sleeper is let
// in as soon as it is woken. So a thread that has met one makes no offer for a while.
class Spinner {
 public:
  explicit Spinner(Clock::time_point now) : since_(now) {}

  // Waits a moment. False once it is time to sleep instead.
  bool pause(Clock::time_point now, bool peer_needs_this_core) const {
    const auto idle = now - since_;
    const bool is_crowded = now < crowded_until;
    if (idle < kPureSpin && !peer_needs_this_core && (is_crowded || !core_is_shared)) {
      cpu_relax();
      return true;
    }
    if (idle > kPatience || is_crowded) return false;
    ::sched_yield();
    const Clock::time_point after = Clock::now();
    core_is_shared = after - now > kSlowYield;
    if (after - now > kTimeSlice) crowded_until = after + kCrowdedFor;
    return true;
  }

 private:
  static constexpr auto kPureSpin = std::chrono::microseconds(50);
  // Longer than a sleeping peer takes to wake, or two ranks would keep putting each other to sleep.
  static constexpr auto kPatience = std::chrono::microseconds(300);
  // A yield this slow ran somebody else, such as another rank.
  static constexpr auto kSlowYield = std::chrono::microseconds(2);
  static constexpr auto kTimeSlice = std::chrono::microseconds(700);
  static constexpr auto kCrowdedFor = std::chrono::milliseconds(500);
  static inline thread_local bool core_is_shared = false;
  static inline thread_local Clock::time_point crowded_until;

  Clock::time_point since_;
};

// A mutex for threads that work in a loop: std::mutex lets such a thread take it straight back.
class FairMutex {
 public:
  std::unique_lock<std::mutex> acquire() {
    std::unique_lock lock(mutex_, std::defer_lock);
    reacquire(lock);
    return lock;
  }

  std::unique_lock<std::mutex> try_acquire() { return {mutex_, std::try_to_lock}; }
  bool is_wanted() const { return contenders_.load(std::memory_order_relaxed) > 0; }

  void reacquire(std::unique_lock<std::mutex>& lock) {
    if (lock.try_lock()) return;
    ++contenders_;
    lock.lock();
    ++handovers_;
    --contenders_;
  }

  // Gives a thread that is waiting for the mutex its turn.
  void let_others_in(std::unique_lock<std::mutex>& lock) {
    if (!is_wanted()) return;
    const unsigned before = handovers_;
    lock.unlock();
    while (handovers_ == before) ::sched_yield();
    reacquire(lock);
  }

 private:
  std::mutex mutex_;
  std::atomic<int> contenders_{0};
  std::atomic<unsigned> handovers_{0};
};

}  // namespace shm_tensor
