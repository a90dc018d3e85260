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

// It is asked without the GIL, and holds no Python object.
using Condition = std::function<bool()>;

// Finishes operations while no caller is in their channel.
//
// That needs the GIL, which a progress thread must never wait for. The janitor's thread runs only
// while there is an operation to watch.
class Janitor {
 public:
  struct Chore {
    Condition is_due;
    std::weak_ptr<void> leftover;  // The chore lapses once this is gone.
    // Called with the GIL. Returns when to call it again, or null.
    std::function<Condition()> tidy;
    bool is_urgent = false;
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
    if (chore.is_urgent) last_urgent_ = Clock::now();
    chores_.push_back(std::move(chore));
    if (is_at_leisure_ && chores_.back().is_urgent) wakeup_.wake_all();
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
  static constexpr Clock::duration kShortestPause = std::chrono::microseconds(100);
  static constexpr Clock::duration kLongestUrgentPause = std::chrono::milliseconds(2);
  static constexpr Clock::duration kLeisurelyPause = std::chrono::milliseconds(20);

  void run() {
    block_signals_and_name_thread("shm_tensor tidy");
    std::list<Chore> chores;
    Clock::time_point last_round = Clock::now();
    while (true) {
      const std::uint32_t ticket = wakeup_.ticket();
      const auto pause = collect(chores);
      if (!pause) return;
      wakeup_.sleep(ticket, *pause);
      const bool does_all = Clock::now() - last_round >= kLeisurelyPause;
      if (does_all) last_round = Clock::now();
      const std::lock_guard lock(gil_mutex_);
      chores.remove_if([&](Chore& chore) {
        if (retired_ || chore.leftover.expired()) return true;
        if (!(does_all || chore.is_urgent) || !chore.is_due()) return false;
        const WithGil gil;
        chore.is_due = chore.tidy();
        return !chore.is_due;
      });
    }
  }

  // Takes the new chores. Returns how long to sleep, or nothing if the thread should end.
  std::optional<Clock::duration> collect(std::list<Chore>& chores) {
    const std::lock_guard lock(mutex_);
    chores.splice(chores.end(), chores_);
    const Clock::duration quiet = Clock::now() - last_urgent_;
    is_at_leisure_ = quiet >= kLeisurelyPause &&
                     std::none_of(chores.begin(), chores.end(), std::mem_fn(&Chore::is_urgent));
    if (!is_at_leisure_) return std::clamp(quiet / 8, kShortestPause, kLongestUrgentPause);
    running_ = !chores.empty();
    return running_ ? std::optional(kLeisurelyPause) : std::nullopt;
  }

  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::list<Chore> chores_;
  Clock::time_point last_urgent_;
  Wakeup wakeup_;
  bool is_at_leisure_ = false;
  bool running_ = false;
  std::mutex gil_mutex_;
  bool retired_ = false;
};

}  // namespace shm_tensor::binding
