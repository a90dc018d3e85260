#pragma once

#include <poll.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>

#include "os/deadline.h"

namespace shm_tensor {

// Detects that an object is being used in a forked child of the process that made it.
class ForkGuard {
 public:
  ForkGuard();
  bool in_child() const;

 private:
  unsigned generation_;
};

// Returns the process's one object of a type. It is never destroyed, and a forked child gets a new
// one.
template <typename Thing>
Thing& per_process() {
  using Guarded = std::pair<ForkGuard, Thing>;
  static std::atomic<Guarded*> shared{new Guarded};
  Guarded* current = shared;
  if (!current->first.in_child()) return current->second;
  auto fresh = std::make_unique<Guarded>();
  return (shared.compare_exchange_strong(current, fresh.get()) ? fresh.release() : current)->second;
}

// An owned file descriptor, which a forked child closes at once.
//
// A peer detects our death by our socket closing. A DataLoader worker that kept the socket open
// would hide it.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept;
  Fd& operator=(Fd&& other) noexcept;
  ~Fd();

  // Takes ownership of the descriptor that `create` returns. If that is -1, the result is empty and
  // errno is kept. Forks are locked out while `create` runs, so it must not block.
  static Fd adopt(const std::function<int()>& create);
  // Like adopt(), but a failure throws "cannot <action>: ...".
  static Fd open(const char* action, const std::function<int()>& create);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  ForkGuard guard_;
};

// Calls ppoll(), and returns whether any descriptor is ready. A signal counts as a timeout.
bool poll_for(pollfd* fds, std::size_t count, Clock::duration timeout);

}  // namespace shm_tensor
