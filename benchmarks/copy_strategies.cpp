// Times the ways to move bytes between two processes, with nothing else in the way.
//
// Run it with `make bench-copies`. Rows are grouped by how far apart the two cores were, since a
// virtual machine's cores move.

#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <tuple>
#include <vector>

#include "os/copy.h"
#include "os/deadline.h"
#include "os/error.h"
#include "os/spin.h"

namespace {

using namespace shm_tensor;

constexpr std::size_t kLargest = 64 << 20;
enum Way : int { kOrdinary, kSenderStreams, kBothStream, kOneCopy, kWays };

struct Side {
  alignas(128) std::atomic<std::uint64_t> written;  // Bytes, since the start.
  alignas(4096) std::byte pool[kLargest];
};

class Rank {
 public:
  Rank(Side* sides, std::byte* memory, pid_t peer, bool leads)
      : ours_(sides[leads ? 0 : 1]),
        theirs_(sides[leads ? 1 : 0]),
        memory_(memory),
        peer_(peer),
        leads_(leads) {}

  // Returns the median microseconds one way. With `echoes`, each rank sends what it has received.
  double time(Way way, std::size_t size, bool echoes) {
    std::byte* const source = memory_ + (echoes ? 0 : kLargest);
    std::vector<double> times(std::clamp<std::size_t>((32 << 20) / size, 5, 200));
    for (double& time : times) {
      const Clock::time_point began = Clock::now();
      if (leads_) send(way, source, size);
      receive(way, source, size);
      if (!leads_) send(way, source, size);
      time = std::chrono::duration<double, std::micro>(Clock::now() - began).count() / 2;
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

 private:
  static std::size_t chunk(std::size_t size) {
    return std::min(size, std::clamp<std::size_t>(size / 16, 16 << 10, 256 << 10));
  }

  void send(Way way, const std::byte* source, std::size_t size) {
    if (way == kOneCopy) return ours_.written.store(sent_ += size);
    const Stores stores = way == kOrdinary ? Stores::kCached : Stores::kPastCache;
    for (std::size_t at = 0; at < size; at += chunk(size)) {
      copy_bytes(ours_.pool + at, source + at, chunk(size), stores);
      ours_.written.store(sent_ += chunk(size), std::memory_order_release);
    }
  }

  void receive(Way way, std::byte* source, std::size_t size) {
    if (way == kOneCopy) {
      await(size);
      const iovec to{memory_, size};
      const iovec from{source, size};
      if (::process_vm_readv(peer_, &to, 1, &from, 1, 0) < 0) throw_errno("read the peer's memory");
      return;
    }
    const Stores stores = way == kBothStream ? Stores::kPastCache : Stores::kCached;
    for (std::size_t at = 0; at < size; at += chunk(size)) {
      await(chunk(size));
      copy_bytes(memory_ + at, theirs_.pool + at, chunk(size), stores);
    }
  }

  void await(std::size_t more) {
    received_ += more;
    for (std::int64_t spins = 0; theirs_.written.load(std::memory_order_acquire) < received_;
         ++spins) {
      if (spins > 1'000'000'000) throw Error(Fault::kTimeout, "the other process has stopped");
      cpu_relax();
    }
  }

  Side& ours_;
  Side& theirs_;
  std::byte* memory_;
  pid_t peer_;
  bool leads_;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
};

void* map(std::size_t size, int flags) {
  return ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
}

void run(int rounds) {
  constexpr double kDistantMicroseconds = 0.25;
  auto* const sides = static_cast<Side*>(map(2 * sizeof(Side), MAP_SHARED));
  auto* const memory = static_cast<std::byte*>(map(2 * kLargest, MAP_PRIVATE));
  const pid_t child = ::fork();
  std::memset(memory, 1, 2 * kLargest);
  Rank rank(sides, memory, child != 0 ? child : ::getppid(), child != 0);
  std::map<std::tuple<bool, bool, std::size_t>, std::array<std::vector<double>, kWays>> rows;
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t size = 16 << 10; size <= kLargest; size *= 4) {
      for (const bool echoes : {false, true}) {
        for (int way = 0; way < kWays; ++way) {
          const auto is_distant = [&] {
            return rank.time(kOrdinary, 64, false) > kDistantMicroseconds;
          };
          const bool before = is_distant();
          const double time = rank.time(static_cast<Way>(way), size, echoes);
          if (is_distant() == before) rows[{before, echoes, size}][way].push_back(time);
        }
      }
    }
  }
  if (child == 0) return;
  ::waitpid(child, nullptr, 0);
  std::puts(
      "Microseconds one way: two copies with ordinary stores, with the sender's\n"
      "non-temporal, with both non-temporal, and one copy by process_vm_readv");
  for (auto& [row, ways] : rows) {
    const auto [is_distant, echoes, size] = row;
    std::printf("%-8s%-10s%6zu KiB", is_distant ? "distant" : "near",
                echoes ? "echoed" : "unchanged", size >> 10);
    for (std::vector<double>& times : ways) {
      std::sort(times.begin(), times.end());
      std::printf("%11.1f", times.empty() ? 0 : times[times.size() / 2]);
    }
    std::printf("  (%zu rounds)\n", ways[0].size());
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    run(count > 1 ? static_cast<int>(std::strtol(arguments[1], nullptr, 10)) : 20);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
