#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "os/fd.h"

namespace shm_tensor {

// Bytes that stay valid while a pointer to them lives.
using Buffer = std::shared_ptr<std::byte>;

// A part of `whole` that keeps all of it alive.
inline Buffer buffer_at(const Buffer& whole, std::size_t offset) {
  return {whole, whole.get() + offset};
}

// When a region's pages are taken from the system.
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

  // Makes sure that these bytes have pages, or throws. For one thread at a time.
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

// The same shared pages at a second address. Empty if that fails.
Buffer map_again(const Buffer& bytes, std::size_t size);

// Private memory, aligned as torch aligns tensors. Empty if there is none to be had.
Buffer allocate_heap(std::size_t size);

}  // namespace shm_tensor
