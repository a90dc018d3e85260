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
class Spinner {
 public:
  explicit Spinner(Clock::time_point now) : since_(now) {}

  // Waits a moment. False once it is time to sleep instead.
  bool pause(Clock::time_point now) const {
    const auto idle = now - since_;
    if (idle > kPatience) return false;
    if (idle < kPureSpin && !core_is_shared) {
      cpu_relax();
      return true;
    }
    ::sched_yield();
    core_is_shared = Clock::now() - now > kSlowYield;
    return true;
  }

 private:
  static constexpr auto kPureSpin = std::chrono::microseconds(50);
  // Longer than a sleeping peer takes to wake, or two ranks would keep putting each other to sleep.
  static constexpr auto kPatience = std::chrono::microseconds(300);
  // A yield this slow ran somebody else, perhaps the very rank that we wait for.
  static constexpr auto kSlowYield = std::chrono::microseconds(2);
  static inline thread_local bool core_is_shared = false;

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

  void reacquire(std::unique_lock<std::mutex>& lock) {
    if (lock.try_lock()) return;
    ++contenders_;
    lock.lock();
    ++handovers_;
    --contenders_;
  }

  // Gives a thread that is waiting for the mutex its turn.
  void let_others_in(std::unique_lock<std::mutex>& lock) {
    if (contenders_.load(std::memory_order_relaxed) == 0) return;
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
