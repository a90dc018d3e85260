#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "binding/python.h"
#include "channel/operation.h"
#include "os/thread.h"

namespace shm_tensor::binding {

// Tidies up after operations that finish while no caller is in their channel.
//
// That needs the GIL, which a progress thread must never wait for. The janitor's thread runs only
// while there is an operation to watch.
class Janitor {
 public:
  struct Chore {
    std::shared_ptr<Operation> operation;
    std::weak_ptr<void> leftover;  // The chore lapses once this is gone.
    std::function<void()> tidy;    // Called with the GIL, once the operation is done.
  };

  // Call it with the GIL.
  static Janitor& get() {
    // Never destroyed, and a forked child gets a new one.
    static Janitor* janitor = nullptr;
    if (janitor == nullptr || janitor->fork_guard_.in_child()) janitor = new Janitor;
    return *janitor;
  }

  void watch(Chore chore) {
    const std::lock_guard lock(mutex_);
    chores_.push_back(std::move(chore));
    if (running_) return;
    try {
      std::thread([this] { run(); }).detach();
      running_ = true;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The channel's next call tidies up.
    }
  }

  // After this the thread no longer asks for the GIL, so the interpreter may end.
  void retire() {
    const WithoutGil unlocked;
    const std::lock_guard lock(gil_mutex_);
    retired_ = true;
  }

 private:
  void run() {
    block_signals_and_name_thread("shm_tensor tidy");
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      std::list<Chore> due;
      {
        const std::lock_guard lock(mutex_);
        running_ = !chores_.empty();
        if (!running_) return;
        for (auto next = chores_.begin(); next != chores_.end();) {
          const auto chore = next++;
          if (chore->operation->done || chore->leftover.expired()) {
            due.splice(due.end(), chores_, chore);
          }
        }
      }
      due.remove_if([](const Chore& chore) { return chore.leftover.expired(); });
      const std::lock_guard lock(gil_mutex_);
      if (due.empty() || retired_) continue;
      const WithGil gil;
      for (; !due.empty(); due.pop_front()) due.front().tidy();
    }
  }

  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::list<Chore> chores_;
  bool running_ = false;
  std::mutex gil_mutex_;
  bool retired_ = false;
};

}  // namespace shm_tensor::binding
