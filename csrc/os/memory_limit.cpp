#include "os/memory_limit.h"

#include <fstream>
#include <limits>
#include <optional>

namespace shm_tensor {
namespace {

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};
constexpr CgroupFiles kCgroupV1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                                "/memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kCgroupV2{"/sys/fs/cgroup", "/memory.max", "/memory.current", ""};

// Returns the number after `key` in a file, or the file's first number if `key` is empty.
std::optional<std::uint64_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::uint64_t number = 0;
  if (file >> number) return number;
  return std::nullopt;
}

// Lowers `room` to what one cgroup's limit leaves, if that is less.
void apply_cgroup(const std::string& folder, const CgroupFiles& files, MemoryRoom& room) {
  const auto limit = read_number(folder + files.limit);
  const auto usage = read_number(folder + files.usage);
  if (!limit || !usage) return;
  std::uint64_t ceiling = *limit;
  // Cached files count as free: the kernel drops them before it kills a process.
  for (const char* cache : {"active_file", "inactive_file"}) {
    ceiling +=
        read_number(folder + "/memory.stat", files.stat_prefix + std::string(cache)).value_or(0);
  }
  const std::uint64_t left = ceiling > *usage ? ceiling - *usage : 0;
  if (left < room.bytes) room = {left, "the container's memory limit"};
}

}  // namespace

MemoryRoom memory_room(const std::string& root) {
  MemoryRoom room{std::numeric_limits<std::uint64_t>::max(), "the machine's memory"};
  if (auto kib = read_number(root + "/proc/meminfo", "MemAvailable:")) room.bytes = *kib * 1024;

  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool v2 = line.rfind("0::", 0) == 0;
    if (!v2 && line.find(":memory:") == std::string::npos) continue;
    const CgroupFiles& files = v2 ? kCgroupV2 : kCgroupV1;
    // Every ancestor's limit applies, and in a container only the top folder may be visible.
    std::string path = line.substr(line.find(':', line.find(':') + 1) + 1);
    const std::string mount = root + files.mount;
    while (true) {
      apply_cgroup(mount + path, files, room);
      const auto slash = path.rfind('/');
      if (slash == std::string::npos) break;
      path.resize(slash);
    }
  }
  return room;
}

}  // namespace shm_tensor
