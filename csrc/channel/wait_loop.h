#pragma once

#include "channel/call.h"
#include "os/spin.h"

namespace shm_tensor {

// Increments a counter for the length of a scope.
class Counted {
 public:
  explicit Counted(int& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  int& count_;
};

// The wait loop of every blocking call: makes progress on the calling thread until `done()`.
//
// Each round runs step(). If that did something, it calls `between` and lets other threads take the
// mutex. If not, it spins for a while and then sleeps, which leaves the work to the progress
// thread. Ctrl-C is checked after a signal and once per time slice, and throws.
//
// Returns false once the deadline has passed and the channel is idle, or `awaited` has not begun to
// move. So a transfer that is making progress is not cut off. `awaited` may be null.
template <typename Done, typename Between>
bool Channel::wait_until(Call& call, const Deadline& deadline, Operation* awaited, Done done,
                         Between between) {
  Clock::time_point now = deadline.start();
  Clock::time_point checked = now;
  Spinner spinner(now);
  while (!done()) {
    const Clock::time_point before = now;
    bool idle = false;
    bool spun = false;
    bool signalled = false;
    {
      const Counted active(active_waiters_);
      idle = !step();
      if (done()) break;
      now = Clock::now();
      if (idle && awaited != nullptr) awaited->note_wait(before);
      if (deadline.expired(now) && (idle || (awaited != nullptr && !awaited->under_way))) {
        return false;
      }
      if (!idle) {
        spinner = Spinner(now);
        between();
        mutex_.let_others_in(call.lock);
      } else if (spins_ && shared_.transport) {
        // Tell the peer not to wake us while we spin. That costs a cache miss on each side, so it
        // pays only for pieces, where every frame is urgent.
        const bool has_pieces =
            receiver_.mid_pieces() || (awaited != nullptr && awaited->wants_pieces);
        shared_.transport->arm(has_pieces ? Interest::kNothing : Interest::kUrgentFrames);
        const bool shares_core = shared_.transport->peer_needs_this_core();
        call.unlocked([&] { spun = spinner.pause(now, shares_core); });
      }
    }
    if (idle && !spun && !done()) {
      signalled = !sleep(call, deadline.slice(), done);
      now = Clock::now();
    }
    if (idle) shared_.stats.waited += now - before;
    if (signalled || now - checked >= Deadline::kSlice) {
      checked = now;
      delegate_progress();
      call.unlocked([&] { deadline.check_interrupt(); });
    }
  }
  return true;
}

}  // namespace shm_tensor
