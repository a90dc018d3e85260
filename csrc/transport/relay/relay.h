#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "os/wakeup.h"
#include "transport/liveness.h"
#include "transport/relay/carrier.h"
#include "transport/transport.h"
#include "wire/batch.h"

namespace shm_tensor {

// A transport that tunnels frames and payloads through a Carrier, which is a gloo group.
//
// Posted frames are queued, and leave in batches. The owner supplies two threads: one runs
// send_loop() and the other receive_loop(), which puts each payload at its offset in the inbox.
//
// Waking a thread costs about as much as the carrier's own latency, so two shortcuts avoid it. The
// posting thread sends a small batch itself when that cannot block. And releases and credits are
// delayed for up to a millisecond, so that they can share another frame's batch.
class Relay : public std::enable_shared_from_this<Relay> {
 public:
  // `socket` may be empty. On one host it detects the peer's death, even while a forked child of
  // the peer keeps the carrier's connection open.
  Relay(std::size_t pool_bytes, std::size_t peer_pool_bytes, Reservation when, Socket socket);

  // Returns the Transport for the channel. Destroying it makes send_loop() send a last batch.
  std::unique_ptr<Transport> transport();

  // Whether the peer's end of the socket is closed.
  bool peer_hung_up() const { return liveness_.socket().peer_hung_up(); }

  // The two threads' loops. Each runs until the last batch or a failure. A failure is not thrown,
  // but reported to the channel as the loss of the peer.
  void send_loop(Carrier& carrier);
  void receive_loop(Carrier& carrier);

 private:
  class End;
  using Lock = std::unique_lock<std::mutex>;

  // Tags 0 and 1 are reserved for the owner.
  static constexpr int kBatchTag = 2;
  static constexpr int kPayloadTag = 3;
  // How many batch receives are posted in advance, so that a sender need not wait for one.
  static constexpr std::uint64_t kReceivesAhead = 4;
  // The loops' timeout. They may idle for a whole run: deadlines belong to the channel's callers.
  static constexpr std::chrono::hours kWholeRun{24 * 3650};

  void post(const Frame& frame);
  bool may_delay(const Frame& frame);
  bool can_send_without_blocking() const;
  bool await_due_batch(Lock& lock);
  void send_batch(Lock& lock, Carrier& carrier, std::chrono::milliseconds limit);

  void receive_payloads(const Batch& batch, Carrier& carrier);
  void publish(const Batch& batch);
  void wake_channel();
  // Reports a failure as the peer's loss. The mutex must be held.
  void report_loss(const std::exception& failure);
  void abort_stuck_send(Lock& lock);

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

  Carrier* carrier_ = nullptr;    // Set while send_loop() runs.
  std::shared_ptr<Batch> batch_;  // Owned by the thread that has set `is_sending_`.
  bool is_sending_ = false;
  bool is_due_ = false;      // `outgoing_` has a frame that must not be delayed.
  bool is_ticking_ = false;  // send_loop() wakes on a timer, so delayed frames need no notify.
  Clock::time_point delayed_since_;
  std::uint64_t delayed_bytes_ = 0;
  std::uint64_t batches_sent_ = 0;
  std::uint64_t peer_receives_posted_ = 0;
  std::deque<std::uint64_t> unread_sizes_;  // Sizes of the batches that the peer may not have read.
};

}  // namespace shm_tensor
