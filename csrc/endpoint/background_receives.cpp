#include "endpoint/background_receives.h"

#include <cstdio>

#include "endpoint/receiving.h"

namespace shm_tensor {

std::weak_ptr<void> BackgroundReceives::add(const std::shared_ptr<Receiving>& receive,
                                            bool is_dropped) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Kept>& kept = entries_[receive->number];
  if (!kept) kept = std::make_shared<Kept>(Kept{receive});
  kept->is_dropped = is_dropped;
  size_ = entries_.size();
  return kept;
}

void BackgroundReceives::remove(std::uint64_t number, std::optional<bool> is_dropped) {
  std::shared_ptr<Kept> removed;  // Destroyed after the unlocking, since that can take the GIL.
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(number);
  if (found == entries_.end() || (is_dropped && found->second->is_dropped != *is_dropped)) return;
  removed = std::move(found->second);
  entries_.erase(found);
  size_ = entries_.size();
}

void BackgroundReceives::deliver_before(std::uint64_t number, std::int64_t tag,
                                        const Deadline& deadline) {
  if (is_empty()) return;
  for (const Kept& kept : finished_up_to(number - 1)) {
    if (kept.is_dropped || kept.receive->operation->tag == tag) deliver(kept, &deadline);
  }
}

void BackgroundReceives::deliver_all(const Deadline& deadline) {
  for (const Kept& kept : finished_up_to(count_)) deliver(kept, &deadline);
}

Condition BackgroundReceives::try_to_deliver(const Receiving& receive) {
  const std::vector<Kept> finished = finished_up_to(receive.number);
  if (finished.empty() || finished.back().receive.get() != &receive) return nullptr;
  for (const Kept& kept : finished) {
    if (kept.receive->operation->tag != receive.operation->tag) continue;
    if (Condition later = deliver(kept, nullptr)) return later;
  }
  return nullptr;
}

std::vector<BackgroundReceives::Kept> BackgroundReceives::finished_up_to(std::uint64_t number) {
  std::vector<Kept> finished;
  const std::lock_guard lock(mutex_);
  for (const auto& [its_number, kept] : entries_) {
    if (its_number > number) break;
    if (kept->receive->operation->done) finished.push_back(*kept);
  }
  return finished;
}

Condition BackgroundReceives::deliver(const Kept& kept, const Deadline* deadline) {
  try {
    if (Condition later = kept.receive->deliver_in_background(deadline, kept.is_dropped))
      return later;
  } catch (const std::exception& error) {
    // If the Work is still held, its wait() raises the same error.
    if (kept.is_dropped) {
      std::fprintf(stderr, "shm_tensor: a receive whose Work was dropped failed: %s\n",
                   error.what());
    }
  }
  remove(kept.receive->number, kept.is_dropped);
  return nullptr;
}

}  // namespace shm_tensor
