#include <doctest/doctest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "transport/allocator.h"

namespace shm_tensor::testing {

TEST_CASE("the allocator agrees with a plain map of what is taken") {
  constexpr std::uint64_t kUnits = 256;
  constexpr std::uint64_t kBase = 4096;
  Allocator allocator({kBase, kUnits * kAlignment});
  std::vector<bool> taken(kUnits);
  std::vector<Extent> live;
  std::mt19937 random(1);
  const auto mark = [&](const Extent& extent, bool now) {
    for (std::uint64_t at = 0; at < footprint(extent.length); at += kAlignment) {
      auto unit = taken.at((extent.offset - kBase + at) / kAlignment);
      REQUIRE(unit != now);
      unit = now;
    }
  };
  for (int step = 0; step < 20'000; ++step) {
    if (!live.empty() && random() % 5 < 2) {
      std::swap(live[random() % live.size()], live.back());
      allocator.release(live.back());
      mark(live.back(), false);
      live.pop_back();
      continue;
    }
    const std::uint64_t length = random() % 2000;
    const auto units = static_cast<int>(footprint(length) / kAlignment);
    const bool fits = std::search_n(taken.begin(), taken.end(), units, false) != taken.end();
    const auto offset = allocator.allocate(length);
    REQUIRE(offset.has_value() == fits);
    if (offset) mark(live.emplace_back(Extent{*offset, length}), true);
  }
}

}  // namespace shm_tensor::testing
