#pragma once

#include <cstddef>
#include <memory>

#include "os/region.h"

namespace shm_tensor {

// Marks a part of a region that a caller holds, and keeps the region mapped.
//
// Shared pages are not copied on write, and are reused once the parent lets go of them. So a forked
// child gets a private copy of every leased part, at the same address.
class Lease {
 public:
  Lease(std::shared_ptr<Region> region, std::byte* begin, std::size_t length);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  // Frees every page of the region that no lease touches.
  static void discard_unleased(const Region& region);

 private:
  struct Registry;

  std::shared_ptr<Region> region_;
  std::byte* begin_;
  std::size_t length_;
  Lease* previous_ = nullptr;
  Lease* next_ = nullptr;
};

}  // namespace shm_tensor
