#include <doctest/doctest.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "os/memory_limit.h"
#include "pair.h"

namespace shm_tensor::testing {
namespace {

MemoryRoom room_with(const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::temp_directory_path() / ("room" + std::to_string(::getpid()));
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  MemoryRoom room = memory_room(root);
  std::filesystem::remove_all(root);
  return room;
}

}  // namespace

TEST_CASE("the room is the tightest of the machine's and every enclosing cgroup's") {
  const std::pair<std::string, std::string> machine{"proc/meminfo",
                                                    "MemTotal: 99 kB\nMemAvailable: 50 kB\n"};
  CHECK(room_with({machine}).bytes == 50 * 1024);
  CHECK(room_with({machine,
                   {"proc/self/cgroup", "0::/job/step\n"},
                   {"sys/fs/cgroup/job/step/memory.max", "max\n"},
                   {"sys/fs/cgroup/job/step/memory.current", "10\n"},
                   {"sys/fs/cgroup/job/memory.max", "1000\n"},
                   {"sys/fs/cgroup/job/memory.current", "900\n"},
                   {"sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 30\nactive_file 5\n"}})
            .bytes == 135);
  const MemoryRoom v1 = room_with({machine,
                                   {"proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"},
                                   {"sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"},
                                   {"sys/fs/cgroup/memory/memory.usage_in_bytes", "200\n"}});
  CHECK(v1.bytes == 500);
  CHECK(v1.limited_by == "the container's memory limit");
}

}  // namespace shm_tensor::testing
