#pragma once

// Compiles the product's ring.h and wakeup.h on Relacy's model of C++ atomics, by renaming what
// they call. The kernel's futex and eventfd are modelled too, without timeouts: a lost wake-up
// is a deadlock.

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstring>
#include <functional>
#include <memory>

#include "os/region.h"
#include "os/socket.h"
#include "wire/frame.h"

// clang-format off
#include <relacy/relacy.hpp>
// clang-format on
#undef new
#undef delete
#undef memory_order_relaxed
#undef memory_order_acquire
#undef memory_order_release
#undef memory_order_seq_cst

namespace model {

// The line of ring.h whose ordering is made relaxed, to show that the check would notice.
inline int weakened_line = 0;
inline bool is_ordered_on[1000];
// Told of each address that the ring's memcpy reads or writes.
inline void (*on_access)(const void* address, bool is_write) = nullptr;

inline rl::memory_order order_on(int line, std::memory_order order) {
  if (order == std::memory_order_relaxed) return rl::mo_relaxed;
  is_ordered_on[line] = true;
  if (line == weakened_line) return rl::mo_relaxed;
  if (order == std::memory_order_seq_cst) return rl::mo_seq_cst;
  return order == std::memory_order_acquire ? rl::mo_acquire : rl::mo_release;
}

// Threads that sleep in the kernel until a condition holds.
class WaitQueue {
 public:
  template <typename Condition>
  void wait(Condition condition) {
    mutex_.lock($);
    while (!condition()) changed_.wait(mutex_, $);
    mutex_.unlock($);
  }

  template <typename Change>
  void notify(Change change) {
    mutex_.lock($);
    change();
    changed_.notify_all($);
    mutex_.unlock($);
  }

 private:
  rl::mutex mutex_;
  rl::condition_variable changed_;
};

}  // namespace model

namespace std {

template <typename T>
class model_atomic {
 public:
  model_atomic(T initial = {}) { value_.store(initial, rl::mo_relaxed, $); }

  T load() const { return value_.load(rl::mo_seq_cst, $); }
  T load(memory_order order, int line = __builtin_LINE()) const {
    return value_.load(model::order_on(line, order), rl::debug_info("load", "ring.h", line));
  }
  void store(T value, memory_order order, int line = __builtin_LINE()) {
    value_.store(value, model::order_on(line, order), rl::debug_info("store", "ring.h", line));
  }
  T exchange(T value) { return value_.exchange(value, rl::mo_seq_cst, $); }
  void operator++() { value_.fetch_add(1, rl::mo_seq_cst, $); }

 private:
  rl::atomic<T> value_;
};

inline void model_fence(memory_order order, int line = __builtin_LINE()) {
  if (const auto chosen = model::order_on(line, order); chosen != rl::mo_relaxed) {
    rl::atomic_thread_fence(chosen, rl::debug_info("fence", "ring.h", line));
  }
}

inline void model_memcpy(void* to, const void* from, size_t size) {
  model::on_access(from, false);
  model::on_access(to, true);
  memcpy(to, from, size);
}

}  // namespace std

inline model::WaitQueue& queue_of_futex(const void* word);

inline long model_futex(long /*call*/, std::model_atomic<std::uint32_t>* word, int operation,
                        std::uint32_t value, const timespec* /*limit*/ = nullptr) {
  if (operation == FUTEX_WAKE) queue_of_futex(word).notify([] {});
  if (operation == FUTEX_WAIT) queue_of_futex(word).wait([&] { return word->load() != value; });
  return 0;
}

#define atomic model_atomic
#define atomic_thread_fence model_fence
#define memcpy model_memcpy
#define syscall model_futex
#define Doorbell RealDoorbell
#include "os/wakeup.h"
#undef Doorbell

namespace shm_tensor {

class Doorbell {
 public:
  void ring() {
    queue_.notify([&] { is_rung_ = true; });
  }
  void sleep() {
    queue_.wait([&] { return std::exchange(is_rung_, false); });
  }

 private:
  model::WaitQueue queue_;
  bool is_rung_ = false;
};

}  // namespace shm_tensor

#include "transport/shm/ring.h"
#undef atomic
#undef atomic_thread_fence
#undef memcpy
#undef syscall
