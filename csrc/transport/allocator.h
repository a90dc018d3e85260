#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "wire/frame.h"

namespace shm_tensor {

// A best-fit allocator of offsets in a range. Best fit keeps large runs whole, and reuses memory
// that is still in the cache.
class Allocator {
 public:
  explicit Allocator(Extent range) { add(range.offset, range.length); }

  std::optional<std::uint64_t> allocate(std::uint64_t length) {
    length = footprint(length);
    const auto fit = by_length_.lower_bound({length, 0});
    if (fit == by_length_.end()) return std::nullopt;
    const auto [room, offset] = *fit;
    remove(by_offset_.find(offset));
    if (room > length) add(offset + length, room - length);
    return offset;
  }

  void release(Extent extent) {
    std::uint64_t begin = extent.offset;
    std::uint64_t end = begin + footprint(extent.length);
    const auto next = by_offset_.lower_bound(begin);
    if (next != by_offset_.begin()) {
      if (const auto before = std::prev(next); before->first + before->second == begin) {
        begin = before->first;
        remove(before);
      }
    }
    if (next != by_offset_.end() && next->first == end) {
      end += next->second;
      remove(next);
    }
    add(begin, end - begin);
  }

  // Returns the length of each free run, by its offset.
  const std::map<std::uint64_t, std::uint64_t>& free_runs() const { return by_offset_; }

 private:
  using Runs = std::map<std::uint64_t, std::uint64_t>;

  void add(std::uint64_t offset, std::uint64_t length) {
    by_offset_.emplace(offset, length);
    by_length_.emplace(length, offset);
  }

  void remove(Runs::iterator run) {
    by_length_.erase({run->second, run->first});
    by_offset_.erase(run);
  }

  Runs by_offset_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_length_;
};

}  // namespace shm_tensor
