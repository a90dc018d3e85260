#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "binding/python.h"
#include "os/fd.h"
#include "os/thread.h"
#include "os/wakeup.h"

namespace shm_tensor::binding {

// Says whether a task is due. It is called without the GIL, and must hold no Python object.
using Condition = std::function<bool()>;

// A thread that finishes operations while no caller is in their channel: it releases sent tensors
// and delivers received ones.
//
// That needs the GIL, which a progress thread must never wait for. The janitor polls, and its
// thread runs only while there is a task.
class Janitor {
 public:
  struct Task {
    Condition is_due;
    std::weak_ptr<void> lifetime;  // The task is dropped once this has expired.
    // Does the work, with the GIL. Returns the condition for running it again, or null.
    std::function<Condition()> run;
    bool is_urgent = false;
  };

  // Returns the process's janitor. Call it with the GIL.
  static Janitor& get() {
    // Never destroyed, and a forked child gets a new one.
    static Janitor* janitor = nullptr;
    if (janitor == nullptr || janitor->fork_guard_.in_child()) janitor = new Janitor;
    return *janitor;
  }

  void watch(Task task) {
    const std::lock_guard lock(mutex_);
    if (task.is_urgent) last_urgent_ = Clock::now();
    new_tasks_.push_back(std::move(task));
    if (is_polling_slowly_ && new_tasks_.back().is_urgent) wakeup_.wake_all();
    if (running_) return;
    try {
      std::thread([this] { run(); }).detach();
      running_ = true;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The channel's next call does the work instead.
    }
  }

  // Stops the thread from taking the GIL again, so that the interpreter may shut down.
  void retire() {
    const WithoutGil unlocked;
    const std::lock_guard lock(gil_mutex_);
    retired_ = true;
  }

 private:
  static constexpr Clock::duration kShortestPause = std::chrono::microseconds(100);
  static constexpr Clock::duration kLongestUrgentPause = std::chrono::milliseconds(2);
  static constexpr Clock::duration kSlowPause = std::chrono::milliseconds(20);

  void run() {
    block_signals_and_name_thread("shm_tensor tidy");
    std::list<Task> tasks;
    Clock::time_point last_round = Clock::now();
    while (true) {
      const std::uint32_t epoch = wakeup_.epoch();
      const auto pause = collect(tasks);
      if (!pause) return;
      wakeup_.sleep(epoch, *pause);
      const bool does_all = Clock::now() - last_round >= kSlowPause;
      if (does_all) last_round = Clock::now();
      const std::lock_guard lock(gil_mutex_);
      tasks.remove_if([&](Task& task) {
        if (retired_ || task.lifetime.expired()) return true;
        if (!(does_all || task.is_urgent) || !task.is_due()) return false;
        const WithGil gil;
        task.is_due = task.run();
        return !task.is_due;
      });
    }
  }

  // Moves the new tasks into `tasks`. Returns how long to sleep, or nothing to end the thread.
  std::optional<Clock::duration> collect(std::list<Task>& tasks) {
    const std::lock_guard lock(mutex_);
    tasks.splice(tasks.end(), new_tasks_);
    const Clock::duration quiet = Clock::now() - last_urgent_;
    is_polling_slowly_ = quiet >= kSlowPause &&
                         std::none_of(tasks.begin(), tasks.end(), std::mem_fn(&Task::is_urgent));
    if (!is_polling_slowly_) return std::clamp(quiet / 8, kShortestPause, kLongestUrgentPause);
    running_ = !tasks.empty();
    return running_ ? std::optional(kSlowPause) : std::nullopt;
  }

  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::list<Task> new_tasks_;
  Clock::time_point last_urgent_;
  Wakeup wakeup_;
  bool is_polling_slowly_ = false;
  bool running_ = false;
  std::mutex gil_mutex_;
  bool retired_ = false;
};

}  // namespace shm_tensor::binding
