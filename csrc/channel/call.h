#pragma once

#include "channel/channel.h"
#include "os/finally.h"

namespace shm_tensor {

// Holds a channel's mutex for one public call. After unlocking, it destroys the objects that the
// channel has discarded, such as the tensors of finished operations.
class Channel::Call {
 public:
  // Set on our own threads. They must never wait for the GIL, so they destroy nothing.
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
    const auto discarded = std::exchange(channel_.shared_.discarded, {});
    lock.unlock();
  }

  // Runs `action` with the mutex released.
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

}  // namespace shm_tensor
