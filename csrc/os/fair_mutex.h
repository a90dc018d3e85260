#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

namespace shm_tensor {

// A mutex that a thread in a work loop can hand to a waiting thread.
//
// Unlocking and relocking a std::mutex does not do that: the looping thread takes it straight back.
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

  // Lets one waiting thread, if there is any, take the mutex, and then locks it again.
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
