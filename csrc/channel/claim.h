#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "os/wakeup.h"

namespace shm_tensor {

// Joins receives on several channels into one: only the first that is matched takes a message.
class Claim {
 public:
  // Returns whether the message from `peer` is the one.
  bool take(std::int64_t peer) {
    std::int64_t open = kOpen;
    if (!source_.compare_exchange_strong(open, peer)) return false;
    taken_.wake_all();
    return true;
  }

  // Returns false if a message has already been taken. Otherwise none will be.
  bool withdraw() { return take(kWithdrawn) || source_ == kWithdrawn; }

  bool is_taken() const { return source_ >= 0; }

  // Returns the peer whose message was taken, or nothing if there is none at the deadline.
  std::optional<std::int64_t> await(const Deadline& deadline) {
    while (true) {
      const std::uint32_t ticket = taken_.ticket();
      if (const std::int64_t source = source_; source >= 0) return source;
      if (deadline.expired()) return std::nullopt;
      taken_.sleep(ticket, deadline.slice());
      deadline.check_interrupt();
    }
  }

 private:
  static constexpr std::int64_t kOpen = -1;
  static constexpr std::int64_t kWithdrawn = -2;

  std::atomic<std::int64_t> source_{kOpen};
  Wakeup taken_;
};

}  // namespace shm_tensor
