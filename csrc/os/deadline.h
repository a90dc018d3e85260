#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>
#include <thread>

namespace shm_tensor {

using Clock = std::chrono::steady_clock;

// The time at which a wait gives up, and a check for Ctrl-C to run until then.
class Deadline {
 public:
  using InterruptCheck = void (*)();  // Throws to end the wait.
  static constexpr auto kSlice = std::chrono::milliseconds(50);

  explicit Deadline(double seconds, InterruptCheck check = nullptr)
      : seconds_(seconds), start_(Clock::now()), check_(check) {
    constexpr double kCentury = 3.2e9;  // Longer would overflow the clock.
    end_ = start_ + std::chrono::duration_cast<Clock::duration>(
                        std::chrono::duration<double>(std::min(seconds, kCentury)));
  }

  // Returns a deadline at most `seconds` from now and no later than this one, with the same check.
  Deadline within(double seconds) const {
    return Deadline(std::min(seconds, seconds_left()), check_);
  }

  double seconds() const { return seconds_; }
  double seconds_left() const {
    return std::max(std::chrono::duration<double>(end_ - Clock::now()).count(), 0.0);
  }
  Clock::time_point start() const { return start_; }
  bool expired(Clock::time_point now = Clock::now()) const { return now >= end_; }

  // Returns how long a waiter may sleep before it must check the deadline and Ctrl-C again.
  Clock::duration slice() const {
    return std::clamp<Clock::duration>(end_ - Clock::now(), Clock::duration::zero(), kSlice);
  }

  void check_interrupt() const {
    if (check_ != nullptr) check_();
  }

  std::string text() const {
    char text[32];
    std::snprintf(text, sizeof text, "%g s", seconds_);
    return text;
  }

 private:
  double seconds_;
  Clock::time_point start_;
  Clock::time_point end_;
  InterruptCheck check_;
};

// Polls `condition` until it holds, for events that wake nobody. Returns false at the deadline.
template <typename Condition>
bool poll_until(const Deadline& deadline, const Condition& condition) {
  constexpr std::int64_t kPollsPerCheck = 256;
  for (std::int64_t polls = 1; !condition(); ++polls) {
    if (deadline.expired()) return false;
    if (polls % kPollsPerCheck == 0) deadline.check_interrupt();
    if (polls > kPollsPerCheck) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

}  // namespace shm_tensor
