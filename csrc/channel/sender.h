#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "channel/link.h"
#include "transport/allocator.h"

namespace shm_tensor {

// Writes messages into the outbox, one after the other, and keeps track of who has which part of
// it. A message takes one block if there is room, and goes through the staging area if not.
class Sender {
 public:
  explicit Sender(Link& link);

  void start(const std::shared_ptr<Send>& send);
  // Afterwards the send is done, or is sure never to be delivered. False if it is too late.
  bool cancel(const std::shared_ptr<Send>& send);
  // Sends the whole tensor at once, if there is room. Nothing may be queued.
  bool send_eagerly(const EagerTensor& tensor);
  bool is_queued(const std::shared_ptr<Send>& send) const;
  // Whether a later send with the same tag is queued.
  bool has_successor(const Send& send) const;
  // Moves up to about one chunk. Returns whether anything changed.
  bool step();

  // Acts on a kRelease or kCredit frame. False for any other, and for one that is impossible.
  bool take_back(const Frame& frame);
  void on_backlog_full(std::uint64_t limit) { peer_backlog_ = limit; }
  void on_waiting(std::int64_t tag, std::uint64_t begun);
  void on_delivered(std::uint64_t frames);
  // Fails what is pending and whatever is started later.
  void end(const Error& cause);

  // A block for the caller to fill. Sending all of it needs no copy.
  std::optional<std::uint64_t> hold_block(std::size_t size);
  // Returns whether the block is free now, and not lent to the peer.
  bool drop_block(std::uint64_t offset);
  // The parts of the outbox that are neither held nor lent.
  std::vector<Extent> unused() const;

  bool busy() const { return !queue_.empty() || !posted_.empty(); }
  // Nothing announces that a GPU has written more, so somebody must keep asking.
  bool must_poll() const { return !queue_.empty() && gpu_is_late_; }
  Error why_stalled() const;
  bool is_held_up_by_backlog() const { return peer_backlog_.has_value(); }
  void list_pending(std::vector<Record>& pending) const;

 private:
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
  void place(const Send& send);
  Frame describe(const Send& send, FrameKind kind);
  std::size_t chunk_length(std::size_t size) const;
  // Returns how many bytes it dealt with: 0 if it must wait.
  std::size_t advance(Send& send);
  std::size_t advance_inline(Send& send);
  void fill(const Send& send, const Extent& chunk);
  void begin(Send& send, Route route);
  void retire_front(std::uint64_t last_frame);
  void enqueue(const std::shared_ptr<Send>& send);
  bool free_if_unused(std::unordered_map<std::uint64_t, Use>::iterator use);

  Link& link_;
  const std::size_t pool_bytes_;
  Allocator blocks_;
  Allocator staging_;
  std::unordered_map<std::uint64_t, Use> uses_;
  std::deque<std::shared_ptr<Send>> queue_;
  Progress progress_;  // Of the queue's front, once that is under way.
  bool gpu_is_late_ = false;
  std::deque<Posted> posted_;
  std::uint64_t begun_ = 0;
  std::uint64_t inline_credits_ = kInlineCredits;
  std::optional<std::pair<std::int64_t, std::uint64_t>> awaited_;  // A tag, and `begun_` then.
  std::optional<std::uint64_t> peer_backlog_;
  std::optional<Error> ended_;
};

}  // namespace shm_tensor
