#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "os/error.h"
#include "os/fd.h"
#include "os/thread.h"

namespace shm_tensor::cuda {

// Makes shared objects whose destructors run on a short-lived thread.
//
// Freeing memory, unpinning it or closing an import can wait for the whole GPU, with no deadline.
class AsyncDeleter {
 public:
  template <typename Thing, typename... Arguments>
  std::shared_ptr<Thing> make(Arguments&&... arguments) {
    auto* const made = new Thing(std::forward<Arguments>(arguments)...);
    ++counts_->existing;
    return {made, [counts = counts_](Thing* thing) { dispose(thing, counts); }};
  }

  bool all_are_gone() const { return counts_->existing == 0; }
  bool is_busy() const { return counts_->dying > 0; }

 private:
  struct Counts {
    std::atomic<int> existing{0};
    std::atomic<int> dying{0};
    ForkGuard fork_guard;
  };

  template <typename Thing>
  static void dispose(Thing* thing, const std::shared_ptr<Counts>& counts) {
    if (counts->fork_guard.in_child()) return;
    ++counts->dying;
    try {
      std::thread([thing, counts] {
        block_signals_and_name_thread("shm_tensor free");
        delete thing;
        --counts->existing;
        --counts->dying;
      }).detach();
    } catch (const std::system_error&) {
      --counts->dying;  // It stays until the process ends.
    }
  }

  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
};

// Waits, in the destructor of such an object, for the queued copies that use it.
template <typename Condition>
void await_before_freeing(const Condition& is_unused) {
  constexpr double kAnHour = 3600;
  try {
    poll_until(Deadline(kAnHour), is_unused);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken context copies nothing more.
  }
}

inline void keep_until_exit(std::shared_ptr<void> thing) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>;
  const std::lock_guard lock(mutex);
  if (thing) kept->push_back(std::move(thing));
}

}  // namespace shm_tensor::cuda
