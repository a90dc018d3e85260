#pragma once

#include <poll.h>

#include <cstddef>
#include <functional>

#include "os/deadline.h"

namespace shm_tensor {

// Tells an object whether it is being used in a forked copy of the process that made it.
class ForkGuard {
 public:
  ForkGuard();
  bool in_child() const;

 private:
  unsigned generation_;
};

// An owned descriptor that a forked child closes at once. An open socket is how a peer knows
// that we live, so a DataLoader worker that kept one would hide our death.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept;
  Fd& operator=(Fd&& other) noexcept;
  ~Fd();

  // Runs `create` where no fork can come between it and the bookkeeping, so it must not block.
  // If it returns -1 the result is empty and errno is kept.
  static Fd adopt(const std::function<int()>& create);
  // The same, but failure throws "cannot <action>: ...".
  static Fd open(const char* action, const std::function<int()>& create);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  ForkGuard guard_;
};

// ppoll(). A signal counts as a timeout. Returns whether any descriptor is ready.
bool poll_for(pollfd* fds, std::size_t count, Clock::duration timeout);

// An eventfd: whoever holds it can wake the thread that polls it.
class Doorbell {
 public:
  Doorbell();
  explicit Doorbell(Fd fd) : fd_(std::move(fd)) {}

  void ring() const;
  void clear() const;
  const Fd& fd() const { return fd_; }

 private:
  Fd fd_;
};

}  // namespace shm_tensor
