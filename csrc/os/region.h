#pragma once

#include <cstddef>
#include <memory>

#include "os/fd.h"

namespace shm_tensor {

// Bytes that stay valid while a pointer to them lives.
using Buffer = std::shared_ptr<std::byte>;

// A part of `whole` that keeps all of it alive.
inline Buffer buffer_at(const Buffer& whole, std::size_t offset) {
  return {whole, whole.get() + offset};
}

// A mapped memfd. It has no name, so it cannot collide, leak or fill /dev/shm.
struct Region {
  Fd fd;
  Buffer bytes;
};

// Reserves every page now, so that a lack of memory is an error here and not SIGBUS later.
Region create_region(std::size_t size);

// Maps a peer's region, after checking that it has this size and can never shrink.
Buffer map_region(const Fd& fd, std::size_t size);

// The same shared pages at a second address. `bytes` is page-aligned. Empty if that fails.
Buffer map_again(const Buffer& bytes, std::size_t size);

// Private memory, aligned as torch aligns tensors. Empty if there is none to be had.
Buffer allocate_heap(std::size_t size);

}  // namespace shm_tensor
