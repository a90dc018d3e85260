#pragma once

#include "channel/channel.h"
#include "os/finally.h"

namespace shm_tensor {

// Holds a channel's mutex for one public call, and afterwards drops what the channel discarded.
class Channel::Call {
 public:
  // Such a thread must never wait for the GIL, so it drops nothing.
  static inline thread_local bool on_background_thread = false;

  explicit Call(Channel& channel) : channel_(channel) {
    if (channel.in_forked_child()) {
      throw Error(Fault::kOther,
                  "a channel cannot be used in a forked child, such as a DataLoader worker",
                  "Use it in the process that connected");
    }
    lock = channel.mutex_.acquire();
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  ~Call() {
    if (on_background_thread) return;
    const auto discarded = std::exchange(channel_.link_.discarded, {});
    lock.unlock();
  }

  template <typename Action>
  void unlocked(const Action& action) {
    struct Relock {
      Call& call;
      ~Relock() { call.channel_.mutex_.reacquire(call.lock); }
    } relock{*this};
    lock.unlock();
    action();
  }

  Lock lock;

 private:
  Channel& channel_;
};

// Counts something for as long as it lives.
class Counted {
 public:
  explicit Counted(int& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  int& count_;
};

// Works until `done`, spinning and then sleeping when there is nothing to do. False at the
// deadline, unless the `awaited` operation, or without one anything, is still moving.
template <typename Done, typename Between>
bool Channel::drive(Call& call, const Deadline& deadline, Operation* awaited, Done done,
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
      const Counted driving(drivers_);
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
      } else if (spins_ && link_.transport) {
        // While we are awake the peer need not wake anybody. Saying so costs a cache miss on each
        // side, which pays only where every frame is urgent: for pieces.
        const bool has_pieces =
            receiver_.mid_pieces() || (awaited != nullptr && awaited->wants_pieces);
        link_.transport->arm(has_pieces ? Interest::kNothing : Interest::kUrgentFrames);
        const bool shares_core = link_.transport->peer_needs_this_core();
        call.unlocked([&] { spun = spinner.pause(now, shares_core); });
      }
    }
    if (idle && !spun && !done()) {
      signalled = !sleep(call, deadline.slice(), done);
      now = Clock::now();
    }
    if (idle) link_.stats.waited += now - before;
    if (signalled || now - checked >= Deadline::kSlice) {
      checked = now;
      hand_over();
      call.unlocked([&] { deadline.check_interrupt(); });
    }
  }
  return true;
}

}  // namespace shm_tensor
