#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "channel/shared_state.h"
#include "transport/allocator.h"

namespace shm_tensor {

// The sending half of a channel. It writes messages into the outbox one after the other, and tracks
// which parts of the outbox are in use.
//
// A message takes one block of the pool if there is room, and otherwise goes in pieces through the
// staging area.
class Sender {
 public:
  explicit Sender(SharedState& shared) : shared_(shared) {}
  // Takes over the outbox of the newly attached transport. Sends queue until then.
  void attach();

  void start(const std::shared_ptr<Send>& send);
  // Withdraws a queued send, which is then never delivered. Returns false if it is too late.
  bool cancel(const std::shared_ptr<Send>& send);
  // Sends a whole tensor at once, or returns false if there is no room. The queue must be empty.
  bool send_eagerly(const EagerTensor& tensor);
  bool is_queued(const Send& send) const {
    return std::any_of(queue_.begin(), queue_.end(),
                       [&](const auto& one) { return one.get() == &send; });
  }
  // Whether a later send with the same tag is queued, other than another thread's blocking one.
  bool has_successor(const Send& send) const;
  // Moves up to about one chunk. Returns whether anything changed.
  bool step();

  // Handles a kRelease or kCredit frame. Returns false for any other kind, and for an invalid one.
  bool reclaim(const Frame& frame);
  void on_backlog_full(std::uint64_t limit) { peer_backlog_ = limit; }
  void on_waiting(std::int64_t tag, std::uint64_t begun);
  void on_delivered(std::uint64_t frames);
  // Fails the pending sends, and all that are started later.
  void end(const Error& cause);

  // Allocates a block for the caller to fill. Sending exactly that block needs no copy.
  std::optional<std::uint64_t> hold_block(std::size_t size);
  // Ends the caller's hold on a block. Returns whether it is now free, and not still lent.
  bool drop_block(std::uint64_t offset);
  // Returns the parts of the outbox that are neither held nor lent.
  std::vector<Extent> unused();

  bool busy() const { return !queue_.empty() || !posted_.empty(); }
  // Whether the sends wait for a GPU. Nothing signals its progress, so somebody must poll.
  bool must_poll() const { return !queue_.empty() && gpu_is_late_; }
  Error why_stalled() const;
  bool is_peer_backlog_full() const { return peer_backlog_.has_value(); }
  void list_pending(std::vector<Record>& pending) const;

 private:
  using Queue = std::deque<std::shared_ptr<Send>>;
  struct Use {
    std::size_t length;
    bool held;  // By a tensor from empty().
    bool lent;  // To the peer.
  };
  struct Progress {
    std::size_t size = 0;
    std::size_t sent = 0;
    std::uint64_t checksum = 0;
    std::optional<std::uint64_t> block;
    bool handed_over = false;
    bool is_inline = false;
  };
  struct Posted {
    std::uint64_t last_frame;
    std::shared_ptr<Send> send;
  };

  bool bring_ready_send_forward();
  std::optional<std::uint64_t> allocate(Allocator& from, Use use);
  std::optional<std::uint64_t> lend(Allocator& from, std::size_t length);
  bool on_release(std::uint64_t offset);
  bool fits_in_frame(std::size_t size) const {
    return size <= Frame::kInlineBytes && inline_credits_ > 0;
  }
  bool place(const Send& send);
  bool waits_for_room(const Send& send) const;
  Frame describe(const Send& send, FrameKind kind);
  std::size_t chunk_length(std::size_t size) const;
  std::size_t advance(Send& send);
  std::size_t advance_inline(Send& send);
  void fill(const Send& send, const Extent& chunk);
  void begin(Send& send, Route route);
  void retire_front(std::uint64_t last_frame);
  void free_spare();
  void enqueue(const std::shared_ptr<Send>& send);
  bool free_if_unused(std::unordered_map<std::uint64_t, Use>::iterator use);

  SharedState& shared_;
  std::size_t pool_bytes_ = 0;
  Allocator blocks_{{}};
  Allocator staging_{{}};
  std::unordered_map<std::uint64_t, Use> uses_;
  // The last block to be released stays allocated, for the next message of its size.
  std::unordered_map<std::uint64_t, Use>::node_type spare_;
  Queue queue_;
  Progress progress_;  // Of the queue's front, once that is under way.
  bool gpu_is_late_ = false;
  std::deque<Posted> posted_;
  std::uint64_t begun_ = 0;
  std::uint64_t inline_credits_ = kInlineCredits;
  std::optional<std::pair<std::int64_t, std::uint64_t>>
      pieces_requested_;  // A kWaiting's tag and count.
  std::optional<std::uint64_t> peer_backlog_;
  std::optional<Error> ended_;
};

}  // namespace shm_tensor
