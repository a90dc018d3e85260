#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "endpoint/janitor.h"
#include "os/deadline.h"

namespace shm_tensor {

class Receiving;

// A channel's receives that are delivered without a wait(): those into a CUDA `out`, and those
// whose Work was dropped. They keep the order in which they were posted. Thread-safe.
class BackgroundReceives {
 public:
  bool is_empty() const { return size_ == 0; }
  std::uint64_t next_number() { return ++count_; }

  // Adds a receive, or notes that its Work was dropped. Returns a token that expires when it is
  // removed.
  std::weak_ptr<void> add(const std::shared_ptr<Receiving>& receive, bool is_dropped);
  // Removes a receive. If `is_dropped` is given, only if it still says so.
  void remove(std::uint64_t number, std::optional<bool> is_dropped = std::nullopt);

  // Delivers the finished receives posted before `number` that were dropped or have `tag`, which
  // may be negative.
  void deliver_before(std::uint64_t number, std::int64_t tag, const Deadline& deadline);
  void deliver_all(const Deadline& deadline);
  // Delivers one finished receive if that needs no wait, after the earlier ones with its tag.
  Condition try_to_deliver(const Receiving& receive);

 private:
  struct Kept {
    std::shared_ptr<Receiving> receive;
    bool is_dropped = false;
  };

  std::vector<Kept> finished_up_to(std::uint64_t number);
  Condition deliver(const Kept& kept, const Deadline* deadline);

  std::mutex mutex_;  // Held only to change or copy the map, so any thread may take it.
  std::map<std::uint64_t, std::shared_ptr<Kept>> entries_;
  std::atomic<std::size_t> size_{0};
  std::atomic<std::uint64_t> count_{0};
};

}  // namespace shm_tensor
