#include "os/lease.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

namespace shm_tensor {

struct Lease::Registry {
  static Registry& get() {
    // Never destroyed: tensors may die while the process exits.
    static Registry* const registry = [] {
      auto* made = new Registry;
      pthread_atfork([] { get().before_fork(); }, [] { get().after_fork(false); },
                     [] { get().after_fork(true); });
      return made;
    }();
    return *registry;
  }

  // Copies every leased part into private memory. The parent does this, because it may reuse a
  // block before the child has run at all.
  void before_fork() {
    mutex.lock();
    for (const Lease* lease = first; lease != nullptr; lease = lease->next_) {
      if (!lease->region_) continue;
      const Region& region = *lease->region_;
      void*& copy = copies[&region];
      if (copy == nullptr) {
        copy = ::mmap(nullptr, region.size(), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      }
      if (copy == MAP_FAILED) continue;
      std::memcpy(static_cast<std::byte*>(copy) + (lease->begin_ - region.data()), lease->begin_,
                  lease->length_);
    }
  }

  // In the child, maps the copies over the shared regions. In the parent, frees them.
  void after_fork(bool in_child) {
    for (const auto& [region, copy] : copies) {
      const std::size_t size = region->size();
      if (!in_child) {
        if (copy != MAP_FAILED) ::munmap(copy, size);
      } else if (copy == MAP_FAILED || ::mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
                                                region->data()) == MAP_FAILED) {
        // There was no memory for a copy. A segfault is better than another message's values.
        ::mprotect(region->data(), size, PROT_NONE);
      }
    }
    copies.clear();
    mutex.unlock();
  }

  std::mutex mutex;
  Lease* first = nullptr;
  std::map<const Region*, void*> copies;
};

Lease::Lease(std::shared_ptr<Region> region, std::byte* begin, std::size_t length)
    : region_(std::move(region)), begin_(begin), length_(length) {
  Registry& registry = Registry::get();
  const std::lock_guard lock(registry.mutex);
  next_ = std::exchange(registry.first, this);
  if (next_ != nullptr) next_->previous_ = this;
}

Lease::~Lease() {
  Registry& registry = Registry::get();
  const std::lock_guard lock(registry.mutex);
  (previous_ != nullptr ? previous_->next_ : registry.first) = next_;
  if (next_ != nullptr) next_->previous_ = previous_;
}

void Lease::discard_unleased(const Region& region) {
  std::map<const std::byte*, std::size_t> leased{{region.data() + region.size(), 0}};
  {
    Registry& registry = Registry::get();
    const std::lock_guard lock(registry.mutex);
    for (const Lease* lease = registry.first; lease != nullptr; lease = lease->next_) {
      if (lease->region_.get() == &region) leased.emplace(lease->begin_, lease->length_);
    }
  }
  const std::byte* gap = region.data();
  for (const auto& [begin, length] : leased) {
    if (begin > gap) region.discard(gap, begin - gap);
    gap = std::max(gap, begin + length);
  }
}

}  // namespace shm_tensor
