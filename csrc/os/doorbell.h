#pragma once

#include <sys/eventfd.h>

#include <utility>

#include "os/fd.h"

namespace shm_tensor {

// An eventfd that wakes the thread polling it. It can be passed to another process.
class Doorbell {
 public:
  Doorbell()
      : fd_(Fd::open("create an eventfd",
                     [] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {}
  explicit Doorbell(Fd fd) : fd_(std::move(fd)) {}

  void ring() const { ::eventfd_write(fd_.get(), 1); }
  void clear() const {
    eventfd_t rings = 0;
    ::eventfd_read(fd_.get(), &rings);
  }
  const Fd& fd() const { return fd_; }

 private:
  Fd fd_;
};

}  // namespace shm_tensor
