#include "endpoint/janitor.h"

#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include "os/fd.h"
#include "os/thread.h"
#include "os/wakeup.h"

namespace shm_tensor::janitor {
namespace {

constexpr Clock::duration kShortestPause = std::chrono::microseconds(100);
constexpr Clock::duration kLongestUrgentPause = std::chrono::milliseconds(2);
constexpr Clock::duration kSlowPause = std::chrono::milliseconds(20);

thread_local bool is_janitor = false;

struct Janitor {
  void run() {
    block_signals_and_name_thread("shm_tensor tidy");
    is_janitor = true;
    std::list<Task> tasks;
    Clock::time_point last_round = Clock::now();
    while (true) {
      const std::uint32_t epoch = wakeup.epoch();
      const auto pause = collect(tasks);
      if (!pause) return;
      wakeup.sleep(epoch, *pause);
      const bool does_all = Clock::now() - last_round >= kSlowPause;
      if (does_all) last_round = Clock::now();
      const std::lock_guard lock(working);
      tasks.remove_if([&](Task& task) {
        if (is_retired || task.lifetime.expired()) return true;
        if (!(does_all || task.is_urgent) || !task.is_due()) return false;
        task.is_due = task.run();
        return !task.is_due;
      });
    }
  }

  // Moves the new tasks into `tasks`. Returns how long to sleep, or nothing to end the thread.
  std::optional<Clock::duration> collect(std::list<Task>& tasks) {
    const std::lock_guard lock(mutex);
    tasks.splice(tasks.end(), new_tasks);
    const Clock::duration quiet = Clock::now() - last_urgent;
    is_polling_slowly = quiet >= kSlowPause &&
                        std::none_of(tasks.begin(), tasks.end(), std::mem_fn(&Task::is_urgent));
    if (!is_polling_slowly) return std::clamp(quiet / 8, kShortestPause, kLongestUrgentPause);
    is_running = !tasks.empty();
    return is_running ? std::optional(kSlowPause) : std::nullopt;
  }

  std::mutex mutex;
  std::list<Task> new_tasks;
  Clock::time_point last_urgent;
  Wakeup wakeup;
  bool is_polling_slowly = false;
  bool is_running = false;
  std::mutex working;  // Held while tasks run. It guards `is_retired`.
  bool is_retired = false;
};

}  // namespace

void watch(Task task) {
  auto& janitor = per_process<Janitor>();
  const std::lock_guard lock(janitor.mutex);
  if (task.is_urgent) janitor.last_urgent = Clock::now();
  if (task.is_urgent && janitor.is_polling_slowly) janitor.wakeup.wake_all();
  janitor.new_tasks.push_back(std::move(task));
  if (janitor.is_running) return;
  try {
    std::thread([&janitor] { janitor.run(); }).detach();
    janitor.is_running = true;
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // The channel's next call does the work instead.
  }
}

bool is_this_thread() { return is_janitor; }

void retire() {
  auto& janitor = per_process<Janitor>();
  const std::lock_guard lock(janitor.working);
  janitor.is_retired = true;
}

}  // namespace shm_tensor::janitor
