#pragma once

#include <atomic>
#include <cstdint>

#include "os/wakeup.h"

namespace shm_tensor {

// Joins the receives that one any-source receive posts on several channels. Only the first to be
// matched takes a message.
class Claim {
 public:
  // Claims the receive for the message from `peer`. Returns false if it is no longer open.
  bool take(std::int64_t peer) {
    std::int64_t open = kOpen;
    if (!source_.compare_exchange_strong(open, peer)) return false;
    taken_.wake_all();
    return true;
  }

  // Closes the claim, so that no message is taken, unless one has been already.
  void withdraw() { take(kWithdrawn); }

  bool is_open() const { return source_ == kOpen; }
  bool is_taken() const { return source_ >= 0; }
  std::int64_t source() const { return source_; }

  // Waits for a message to be taken, and returns false at the deadline.
  bool await(const Deadline& deadline) {
    while (true) {
      const std::uint32_t epoch = taken_.epoch();
      if (is_taken()) return true;
      if (deadline.expired()) return false;
      taken_.sleep(epoch, deadline.slice());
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
