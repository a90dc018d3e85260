#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "transport/liveness.h"
#include "transport/relay/carrier.h"
#include "transport/transport.h"
#include "wire/batch.h"

namespace shm_tensor {

// A transport without a wire of its own. Two threads of the owner's move its batches over a
// Carrier, in our case torch.distributed.
//
// Waking a thread costs about as much as the carrier does. So a small batch is sent by the thread
// that posts it, when that cannot block, and releases wait a moment for a batch to ride with.
class Relay : public std::enable_shared_from_this<Relay> {
 public:
  // `socket` may be empty. On one host it reports a death that a forked child would hide.
  Relay(std::size_t pool_bytes, std::size_t peer_pool_bytes, Reservation when, Socket socket);

  // The channel's end. Its destruction makes carry_out() send a last batch.
  std::unique_ptr<Transport> transport();

  // Whether the peer's end of the socket is closed.
  bool peer_hung_up() const;

  // Each runs until the last batch or a failure, which the channel hears of as the peer's loss.
  void carry_out(Carrier& carrier);
  void carry_in(Carrier& carrier);

 private:
  class End;
  using Lock = std::unique_lock<std::mutex>;

  // Tags 0 and 1 are the owner's.
  static constexpr int kBatchTag = 2;
  static constexpr int kPayloadTag = 3;
  // Receives for batches that are posted ahead, so that a sender need not wait for one.
  static constexpr std::uint64_t kReceivesAhead = 4;
  // The carriers may idle for a whole run. It is the channel's callers that have deadlines.
  static constexpr std::chrono::hours kWholeRun{24 * 3650};

  void post(const Frame& frame);
  bool may_linger(const Frame& frame);
  bool can_send_without_blocking() const;
  bool await_turn(Lock& lock);
  void send_batch(Lock& lock, Carrier& carrier, std::chrono::milliseconds limit);

  void take_in(const Batch& batch, Carrier& carrier);
  void put(const Batch& batch);
  void wake_channel();
  // Reports a failure as the peer's loss. The mutex must be held.
  void lose(const std::exception& failure);

  Pool outbox_;
  Pool inbox_;
  Liveness liveness_;
  Doorbell bell_;
  Wakeup callers_;
  std::atomic<bool> callers_sleep_{false};
  std::atomic<std::uint64_t> receives_posted_{0};
  std::atomic<std::uint64_t> delivered_{0};

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Frame> outgoing_;
  std::deque<Frame> incoming_;
  std::optional<std::string> loss_;
  bool closed_ = false;

  Carrier* carrier_ = nullptr;    // While carry_out() runs.
  std::shared_ptr<Batch> batch_;  // For the thread that has set `is_sending_`.
  bool is_sending_ = false;
  bool is_due_ = false;      // `outgoing_` has a frame that may not linger.
  bool is_ticking_ = false;  // carry_out() wakes by itself in time for those that do.
  Clock::time_point lingering_since_;
  std::uint64_t lingering_bytes_ = 0;
  std::uint64_t batches_sent_ = 0;
  std::uint64_t peer_receives_posted_ = 0;
  std::deque<std::uint64_t> unread_sizes_;  // Of the batches that the peer may not have read.
};

}  // namespace shm_tensor
