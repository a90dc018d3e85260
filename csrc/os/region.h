#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "os/fd.h"

namespace shm_tensor {

// A pointer to bytes that keeps them alive.
using Buffer = std::shared_ptr<std::byte>;

// Returns a pointer into `whole` that keeps all of it alive.
inline Buffer buffer_at(const Buffer& whole, std::size_t offset) {
  return {whole, whole.get() + offset};
}

// When a region's pages are allocated.
enum class Reservation : std::uint8_t { kAtOnce, kOnDemand };

// A mapped memfd. It has no name, so it cannot collide, leak or fill /dev/shm.
//
// Pages are reserved before their first use, so that a lack of memory is an error and not SIGBUS.
class Region : public std::enable_shared_from_this<Region> {
 public:
  static std::shared_ptr<Region> create(std::size_t size, Reservation when = Reservation::kAtOnce);
  // Maps a peer's region, after checking that it has this size and can never shrink.
  static std::shared_ptr<Region> map(const Fd& fd, std::size_t size);

  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  Buffer bytes() { return {shared_from_this(), data_}; }
  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

  const Fd& fd() const { return fd_; }
  // Closes the descriptor, unless reserve() still needs it.
  void close_fd();

  // Allocates the pages behind these bytes if they have none, or throws. Not thread-safe.
  void reserve(const std::byte* begin, std::size_t length);
  // Frees the whole pages among these bytes, for every process that maps them.
  void discard(const std::byte* begin, std::size_t length) const;

 private:
  Region(const Fd& fd, std::size_t size, bool populate);

  std::byte* data_;
  std::size_t size_;
  Fd fd_;
  std::vector<bool> reserved_;  // By granule. Empty if the region does not grow.
};

// Maps the same shared pages at a second address. Returns null on failure.
Buffer map_again(const Buffer& bytes, std::size_t size);

// Allocates private memory, aligned as torch aligns tensors. Returns null if there is none.
Buffer allocate_heap(std::size_t size);

}  // namespace shm_tensor
