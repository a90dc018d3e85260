#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <vector>

namespace stand_in {

// Returns false if it must wait.
using Step = std::function<bool()>;

// A hardware queue. Work runs as late as CUDA allows: only once something depends on it. So a copy
// that lacks a wait runs before the work that it should have followed.
class Queue {
 public:
  std::uint64_t push(Step step) {
    steps_.push_back(std::move(step));
    return done_ + steps_.size();
  }

  bool has_passed(std::uint64_t position) const { return done_ >= position; }

  bool run_to(std::uint64_t position) {
    if (is_running_) return has_passed(position);  // Two queues wait for each other.
    is_running_ = true;
    for (; !has_passed(position) && steps_.front()(); ++done_) steps_.pop_front();
    is_running_ = false;
    return has_passed(position);
  }

 private:
  std::deque<Step> steps_;
  std::uint64_t done_ = 0;
  bool is_running_ = false;
};

// A place in a queue.
struct Mark {
  std::shared_ptr<Queue> queue;
  std::uint64_t position = 0;

  bool is_passed() const { return !queue || queue->has_passed(position); }
  bool try_to_pass() const { return !queue || queue->run_to(position); }
};

}  // namespace stand_in
