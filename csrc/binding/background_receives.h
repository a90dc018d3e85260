#pragma once

#include <cstdio>
#include <limits>
#include <map>
#include <memory>
#include <vector>

#include "binding/janitor.h"
#include "channel/operation.h"

namespace shm_tensor::binding {

// A channel's receives that are delivered without a wait(): those into a CUDA `out`, and those
// whose Work was dropped. They keep the order in which they were posted. The GIL guards it.
class BackgroundReceives {
 public:
  class Entry {
   public:
    virtual ~Entry() = default;
    virtual const std::shared_ptr<Receive>& operation() const = 0;
    // Delivers a finished receive. Returns null, or the condition for trying again. With no
    // deadline, neither the host nor any stream waits.
    virtual Condition deliver_in_background(const Deadline* deadline) = 0;

    std::uint64_t number = 0;  // Its place in the order of posting.
    bool is_dropped = false;
  };

  bool is_empty() const { return entries_.empty(); }
  std::uint64_t next_number() { return ++count_; }

  // Adds a receive. Returns a token that expires when it is removed.
  std::weak_ptr<void> add(const std::shared_ptr<Entry>& entry) {
    return entries_.try_emplace(entry->number, Kept{entry}).first->second.token;
  }
  // Destroys the entry only after it has left the map, since its destructor may run Python code.
  void remove(std::uint64_t number) { const auto removed = entries_.extract(number); }

  // Matches no tag. An empty std::optional would draw a false warning from gcc 12.
  static constexpr std::int64_t kNoTag = std::numeric_limits<std::int64_t>::min();

  // Delivers the finished receives posted before `number` that were dropped or have this tag.
  void deliver_before(std::uint64_t number, std::int64_t tag, const Deadline& deadline) {
    if (entries_.empty()) return;
    for (const auto& entry : finished_up_to(number - 1)) {
      if (entry->is_dropped || entry->operation()->tag == tag) deliver(*entry, &deadline);
    }
  }

  void deliver_all(const Deadline& deadline) {
    for (const auto& entry : finished_up_to(count_)) deliver(*entry, &deadline);
  }

  // Delivers one finished receive if that needs no wait, after the earlier ones with its tag.
  Condition try_to_deliver(std::uint64_t number) {
    const auto found = entries_.find(number);
    if (found == entries_.end()) return nullptr;
    const std::int64_t tag = found->second.entry->operation()->tag;
    for (const auto& entry : finished_up_to(number)) {
      if (entry->operation()->tag != tag) continue;
      if (Condition later = deliver(*entry, nullptr)) return later;
    }
    return nullptr;
  }

 private:
  struct Kept {
    std::shared_ptr<Entry> entry;
    std::shared_ptr<void> token = std::make_shared<bool>();
  };

  // Returns the finished receives up to `number`. A copy, since a delivery can release the GIL.
  std::vector<std::shared_ptr<Entry>> finished_up_to(std::uint64_t number) const {
    std::vector<std::shared_ptr<Entry>> finished;
    for (const auto& [its_number, kept] : entries_) {
      if (its_number > number) break;
      if (kept.entry->operation()->done) finished.push_back(kept.entry);
    }
    return finished;
  }

  Condition deliver(Entry& entry, const Deadline* deadline) {
    const py::error_scope keeps_the_exception_in_flight;
    try {
      if (Condition later = entry.deliver_in_background(deadline)) return later;
    } catch (const std::exception& error) {
      // If the Work is still held, its wait() raises the same error.
      if (entry.is_dropped) {
        std::fprintf(stderr, "shm_tensor: a receive whose Work was dropped failed: %s\n",
                     error.what());
      }
    }
    remove(entry.number);
    return nullptr;
  }

  std::map<std::uint64_t, Kept> entries_;
  std::uint64_t count_ = 0;
};

}  // namespace shm_tensor::binding
