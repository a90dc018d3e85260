#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdint>

#include "os/deadline.h"

namespace shm_tensor {

// Lets threads sleep until another wakes them. Unlike a condition variable, it also ends the sleep
// of a thread that gets a signal, and works in memory that processes share.
class Wakeup {
 public:
  // Take this before looking at the condition.
  std::uint32_t ticket() const { return count_.load(); }

  // Returns at once if wake_all() was called since `ticket`. False if a signal ended the sleep.
  bool sleep(std::uint32_t ticket, Clock::duration limit) {
    const auto nanoseconds = std::chrono::nanoseconds(limit).count();
    const timespec time{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    return ::syscall(SYS_futex, &count_, FUTEX_WAIT, ticket, &time) == 0 || errno != EINTR;
  }

  void wake_all() {
    ++count_;
    ::syscall(SYS_futex, &count_, FUTEX_WAKE, INT_MAX);
  }

 private:
  std::atomic<std::uint32_t> count_{0};
};

}  // namespace shm_tensor
