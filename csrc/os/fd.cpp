#include "os/fd.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "os/error.h"

namespace shm_tensor {
namespace {

std::atomic<unsigned> fork_generation{0};

struct OpenFds {
  std::mutex mutex;
  std::unordered_set<int> fds;
};

OpenFds& open_fds() {
  // Never destroyed: other threads may close descriptors while the process exits.
  static OpenFds* const table = [] {
    auto* made = new OpenFds;
    pthread_atfork([] { open_fds().mutex.lock(); }, [] { open_fds().mutex.unlock(); },
                   [] {
                     for (int fd : open_fds().fds) ::close(fd);
                     open_fds().fds.clear();
                     ++fork_generation;
                     open_fds().mutex.unlock();
                   });
    return made;
  }();
  return *table;
}

}  // namespace

ForkGuard::ForkGuard() : generation_(fork_generation) { open_fds(); }

bool ForkGuard::in_child() const {
  return generation_ != fork_generation.load(std::memory_order_relaxed);
}

Fd::Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), guard_(other.guard_) {}

Fd& Fd::operator=(Fd&& other) noexcept {
  std::swap(fd_, other.fd_);
  std::swap(guard_, other.guard_);
  return *this;
}

Fd::~Fd() {
  if (fd_ < 0 || guard_.in_child()) return;
  std::lock_guard lock(open_fds().mutex);
  open_fds().fds.erase(fd_);
  ::close(fd_);
}

Fd Fd::adopt(const std::function<int()>& create) {
  Fd result;
  std::lock_guard lock(open_fds().mutex);
  result.fd_ = create();
  if (result) open_fds().fds.insert(result.fd_);
  return result;
}

Fd Fd::open(const char* action, const std::function<int()>& create) {
  Fd result = adopt(create);
  if (!result) throw_errno(action);
  return result;
}

bool poll_for(pollfd* fds, std::size_t count, Clock::duration timeout) {
  const auto nanoseconds = std::chrono::nanoseconds(timeout).count();
  const timespec limit{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  return ::ppoll(fds, count, &limit, nullptr) > 0;
}

}  // namespace shm_tensor
