#include "os/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "os/error.h"
#include "os/memory_limit.h"

namespace shm_tensor {
namespace {

constexpr std::size_t kHugePage = 2 << 20;
constexpr std::size_t kGranule = 1 << 20;

// Allocates the pages of a memfd in steps, or throws if memory is short.
//
// Past a cgroup's limit fallocate does not fail: the process is killed. So the free memory is
// checked first, and again between steps, because other ranks are reserving their pools too.
void allocate_pages(const Fd& fd, std::size_t offset, std::size_t size) {
  constexpr std::size_t kStep = 16 << 20;
  constexpr std::size_t kSpare = 32 << 20;
  const auto refusal = [&](const std::string& why) {
    return Error(Fault::kOther, "cannot reserve a pool of " + bytes_text(size) + ": " + why,
                 "Pass a smaller pool_bytes, or give the job more memory");
  };
  for (std::size_t done = 0; done < size;) {
    if (const MemoryRoom room = memory_room(); room.bytes < size - done + kSpare) {
      throw refusal(room.limited_by + " leaves " + bytes_text(room.bytes + done));
    }
    const std::size_t step = std::min(kStep, size - done);
    if (::fallocate(fd.get(), 0, static_cast<off_t>(offset + done), static_cast<off_t>(step)) ==
        0) {
      done += step;
    } else if (errno != EINTR) {
      throw refusal(errno_text(errno));
    }
  }
}

Buffer own_mapping(void* address, std::size_t size) {
  return {static_cast<std::byte*>(address), [size](std::byte* bytes) { ::munmap(bytes, size); }};
}

}  // namespace

Region::Region(const Fd& fd, std::size_t size, bool populate) : size_(size) {
  void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_SHARED | (populate ? MAP_POPULATE : 0), fd.get(), 0);
  if (address == MAP_FAILED) {
    throw Error(Fault::kOther,
                "cannot map a pool of " + bytes_text(size) + ": " + errno_text(errno),
                "Pass a smaller pool_bytes");
  }
  data_ = static_cast<std::byte*>(address);
}

Region::~Region() { ::munmap(data_, size_); }

std::shared_ptr<Region> Region::create(std::size_t size, Reservation when) {
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    throw Error(Fault::kOther,
                "cannot create a pool of " + bytes_text(size) +
                    ": it counts as a file, and files " + "are limited to " +
                    bytes_text(limit.rlim_cur),
                "Raise the limit with `ulimit -f`, or lower pool_bytes or SHM_TENSOR_POOL_BYTES");
  }
  Fd fd = Fd::open("create shared memory",
                   [] { return ::memfd_create("shm_tensor", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  const bool at_once = when == Reservation::kAtOnce;
  if (at_once) allocate_pages(fd, 0, size);
  if (::ftruncate(fd.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno("seal shared memory");
  }
  std::shared_ptr<Region> region(new Region(fd, size, at_once));
  region->fd_ = std::move(fd);
  if (!at_once) region->reserved_.resize(size / kGranule + 1);
  return region;
}

std::shared_ptr<Region> Region::map(const Fd& fd, std::size_t size) {
  struct stat status{};
  const int seals = ::fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(fd.get(), &status) != 0 ||
      static_cast<std::size_t>(status.st_size) != size) {
    throw Error(Fault::kIntegrity, "the peer's pool is not sealed memory of the agreed size");
  }
  const bool is_reserved = static_cast<std::size_t>(status.st_blocks) * 512 >= size;
  return std::shared_ptr<Region>(new Region(fd, size, is_reserved));
}

void Region::close_fd() {
  if (reserved_.empty()) fd_ = Fd();
}

void Region::reserve(const std::byte* begin, std::size_t length) {
  if (reserved_.empty() || length == 0) return;
  const auto granule = [&](const std::byte* at) {
    return reserved_.begin() + (at - data_) / static_cast<std::ptrdiff_t>(kGranule);
  };
  const auto end = granule(begin + length - 1) + 1;
  const auto first = std::find(granule(begin), end, false);
  if (first == end) return;
  const std::size_t offset = (first - reserved_.begin()) * kGranule;
  allocate_pages(fd_, offset, std::min<std::size_t>((end - first) * kGranule, size_ - offset));
  std::fill(first, end, true);
}

void Region::discard(const std::byte* begin, std::size_t length) const {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t offset = begin - data_;
  const std::size_t from = (offset + page - 1) / page * page;
  const std::size_t to = (offset + length) / page * page;
  if (from < to) ::madvise(data_ + from, to - from, MADV_REMOVE);
}

Buffer map_again(const Buffer& bytes, std::size_t size) {
  // Pools begin at multiples of 4 KiB, and pages may be larger.
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(bytes.get()) % ::sysconf(_SC_PAGESIZE);
  void* address = ::mremap(bytes.get() - lead, 0, lead + size, MREMAP_MAYMOVE);
  return address == MAP_FAILED ? nullptr : buffer_at(own_mapping(address, lead + size), lead);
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
