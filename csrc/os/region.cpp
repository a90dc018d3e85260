#include "os/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

#include "os/error.h"
#include "os/memory_limit.h"

namespace shm_tensor {
namespace {

constexpr std::size_t kHugePage = 2 << 20;

void require_room(std::size_t size, std::size_t reserved) {
  constexpr std::size_t kSpare = 32 << 20;
  const MemoryRoom room = memory_room();
  if (room.bytes >= size - reserved + kSpare) return;
  throw Error(Fault::kOther, "cannot reserve a pool of " + bytes_text(size) + ": " +
                                 room.limited_by + " leaves " + bytes_text(room.bytes + reserved) +
                                 ". Pass a smaller pool_bytes, or give the job more memory");
}

// Past a cgroup's limit fallocate does not fail: the process is killed. So look first, and look
// again between steps, because the other ranks are reserving theirs too.
void reserve(const Fd& fd, std::size_t size) {
  constexpr std::size_t kStep = 16 << 20;
  for (std::size_t done = 0; done < size;) {
    require_room(size, done);
    const std::size_t step = std::min(kStep, size - done);
    if (::fallocate(fd.get(), 0, static_cast<off_t>(done), static_cast<off_t>(step)) == 0) {
      done += step;
    } else if (errno != EINTR) {
      throw_errno("reserve a pool of " + bytes_text(size) + " (try a smaller pool_bytes)");
    }
  }
}

Buffer own_mapping(void* address, std::size_t size) {
  return {static_cast<std::byte*>(address), [size](std::byte* bytes) { ::munmap(bytes, size); }};
}

Buffer map_shared(const Fd& fd, std::size_t size) {
  void* address =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd.get(), 0);
  if (address == MAP_FAILED) {
    throw_errno("map a pool of " + bytes_text(size) + " (try a smaller pool_bytes)");
  }
  return own_mapping(address, size);
}

}  // namespace

Region create_region(std::size_t size) {
  Fd fd = Fd::open("create shared memory",
                   [] { return ::memfd_create("shm_tensor", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  reserve(fd, size);
  if (::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno("seal shared memory");
  }
  Buffer bytes = map_shared(fd, size);
  return {std::move(fd), std::move(bytes)};
}

Buffer map_region(const Fd& fd, std::size_t size) {
  struct stat status{};
  const int seals = ::fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(fd.get(), &status) != 0 ||
      static_cast<std::size_t>(status.st_size) != size) {
    throw Error(Fault::kIntegrity, "the peer's pool is not sealed memory of the agreed size");
  }
  return map_shared(fd, size);
}

Buffer map_again(const Buffer& bytes, std::size_t size) {
  void* address = ::mremap(bytes.get(), 0, size, MREMAP_MAYMOVE);
  return address == MAP_FAILED ? nullptr : own_mapping(address, size);
}

Buffer allocate_heap(std::size_t size) {
  const bool huge = size >= 2 * kHugePage;
  void* address = nullptr;
  if (::posix_memalign(&address, huge ? kHugePage : 64, std::max<std::size_t>(size, 1)) != 0) {
    return nullptr;
  }
  // Faulting fresh memory in 4 KiB at a time costs more than the copy into it.
  if (huge) ::madvise(address, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(address), std::free};
}

}  // namespace shm_tensor
