#pragma once

#include <cstddef>
#include <memory>

#include "os/region.h"

namespace shm_tensor {

// Marks a part of a region as held by a caller, and keeps the region mapped.
//
// A forked child gets a private copy of every leased part, at the same address. Shared pages are
// not copied on write, so the child would otherwise see them reused once the parent drops them.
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
