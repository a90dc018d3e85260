#pragma once

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <utility>

#include "os/deadline.h"
#include "os/fd.h"

// The two ways to wake a thread: one that only sleeps, and one that also polls descriptors.
namespace shm_tensor {

// A futex on which threads sleep until another wakes them.
//
// Unlike a condition variable, it works in shared memory, and a signal ends the sleep.
class Wakeup {
 public:
  // Returns the value to pass to sleep(). Read it before checking the condition.
  std::uint32_t epoch() const { return count_.load(); }

  // Sleeps, unless wake_all() was called since `epoch` was read. Returns false on a signal.
  bool sleep(std::uint32_t epoch, Clock::duration limit) {
    const auto nanoseconds = std::chrono::nanoseconds(limit).count();
    const timespec time{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    return ::syscall(SYS_futex, &count_, FUTEX_WAIT, epoch, &time) == 0 || errno != EINTR;
  }

  void wake_all() {
    ++count_;
    ::syscall(SYS_futex, &count_, FUTEX_WAKE, INT_MAX);
  }

 private:
  std::atomic<std::uint32_t> count_{0};
};

// An eventfd that wakes the thread polling it. It can be passed to another process.
class Doorbell {
 public:
  Doorbell()
      : fd_(Fd::open("create an eventfd",
                     [] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {}
  explicit Doorbell(Fd fd) : fd_(std::move(fd)) {}

  void ring() const { ::eventfd_write(fd_.get(), 1); }
  void clear() const {
    eventfd_t rings = 0;
    ::eventfd_read(fd_.get(), &rings);
  }
  const Fd& fd() const { return fd_; }

 private:
  Fd fd_;
};

}  // namespace shm_tensor
