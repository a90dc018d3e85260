#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

namespace shm_tensor {

// A group's withdrawn transfers, and whether a later one has overtaken each. Posted again, such a
// one would change places with it. Thread-safe.
class Withdrawals {
 public:
  struct Transfer {
    bool is_send;
    int peer;  // Or -1, for any source.
    std::int64_t tag;
    std::uint64_t number = UINT64_MAX;  // Its place in the order of posting.
  };
  struct Entry : Transfer {
    std::atomic<bool> is_overtaken;
  };

  std::uint64_t next_number() { return ++numbers_; }

  // The entry counts for as long as the caller holds it.
  std::shared_ptr<Entry> add(const Transfer& transfer, bool is_overtaken) {
    std::shared_ptr<Entry> entry(new Entry{transfer, {is_overtaken}});
    const std::lock_guard lock(mutex_);
    entries_.push_back(entry);
    is_empty_ = false;
    return entry;
  }

  void note_posted(const Transfer& later) {
    if (is_empty_) return;
    const std::lock_guard lock(mutex_);
    entries_.remove_if([&](const std::weak_ptr<Entry>& weak) {
      const std::shared_ptr<Entry> entry = weak.lock();
      if (entry && overtakes(later, *entry)) entry->is_overtaken = true;
      return !entry || entry->is_overtaken;
    });
    is_empty_ = entries_.empty();
  }

 private:
  static bool overtakes(const Transfer& later, const Transfer& earlier) {
    return later.number > earlier.number && later.is_send == earlier.is_send &&
           later.tag == earlier.tag && (later.peer == earlier.peer || later.peer < 0);
  }

  std::atomic<std::uint64_t> numbers_{0};
  std::atomic<bool> is_empty_{true};
  std::mutex mutex_;
  std::list<std::weak_ptr<Entry>> entries_;
};

}  // namespace shm_tensor
