// The sender's data path: turning queued sends into frames.

#include "channel/sender.h"

#include <algorithm>
#include <unordered_set>

namespace shm_tensor {

void Sender::attach() {
  const Pool& outbox = shared_.transport->outbox();
  pool_bytes_ = outbox.pool_bytes;
  blocks_ = Allocator({0, pool_bytes_});
  staging_ = Allocator(outbox.staging());
}

void Sender::start(const std::shared_ptr<Send>& send) {
  send->started = shared_.recorder.now();
  enqueue(send);
}

void Sender::enqueue(const std::shared_ptr<Send>& send) {
  if (!ended_) return queue_.push_back(send);
  shared_.finish(send, shared_.explain(kSending, *send, *ended_));
  if (send->tag >= 0) shared_.lost_send = send->error;
}

bool Sender::cancel(const std::shared_ptr<Send>& send) {
  const auto found = std::find(queue_.begin(), queue_.end(), send);
  if (found == queue_.end()) return false;
  if (send->under_way) shared_.post(FrameKind::kAbort, true);
  queue_.erase(found);
  send->is_withdrawn = true;
  shared_.finish(send, Error(Fault::kOther, "the send was cancelled"), RecordState::kWithdrawn);
  return true;
}

bool Sender::has_successor(const Send& send) const {
  for (auto other = queue_.rbegin(); other != queue_.rend() && other->get() != &send; ++other) {
    if ((*other)->tag == send.tag && (*other)->waiters == 0) return true;
  }
  return false;
}

bool Sender::step() {
  const std::size_t budget = shared_.transport->chunk_bytes();
  constexpr std::size_t kCostOfAFrame = 4096;
  std::size_t spent = 0;
  while (spent < budget && !queue_.empty() && !shared_.backed_up() && bring_ready_send_forward()) {
    const std::size_t moved = advance(*queue_.front());
    if (moved == 0) break;
    spent += std::max(moved, kCostOfAFrame);
  }
  const std::size_t before = posted_.size();
  on_delivered(shared_.transport->delivered());
  return spent > 0 || posted_.size() != before;
}

// Moves the first send that can proceed to the front of the queue. Returns false if there is none.
//
// So a GPU tensor that is still being computed holds up only the sends with its own tag.
bool Sender::bring_ready_send_forward() {
  const auto ready = [](const Send& send) {
    return send.under_way || !send.bytes_ready || send.bytes_ready() > 0;
  };
  gpu_is_late_ = false;
  if (ready(*queue_.front())) return true;
  std::unordered_set<std::int64_t> blocked;
  for (auto send = queue_.begin(); send != queue_.end(); ++send) {
    if (blocked.insert((*send)->tag).second && ready(**send)) {
      std::rotate(queue_.begin(), send, send + 1);
      return true;
    }
  }
  gpu_is_late_ = true;
  return false;
}

// Chooses how a send travels. In order of preference: in the pool block where it already lies,
// inside its frame, in a new block, or in pieces. Pieces come before a new block if the receiver
// has asked for them.
//
// Returns false if it should wait for a block instead.
bool Sender::place(const Send& send) {
  progress_ = {};
  progress_.size = send.descriptor.payload_bytes();
  const std::uint64_t offset =
      reinterpret_cast<std::uintptr_t>(send.data) -
      reinterpret_cast<std::uintptr_t>(shared_.transport->outbox().bytes.get());
  const auto use = uses_.find(offset);
  progress_.handed_over = send.may_hand_over && use != uses_.end() && use->second.held &&
                          !use->second.lent && use->second.length == progress_.size;
  if (progress_.handed_over) {
    use->second.lent = true;
    progress_.block = offset;
  } else if (send.descriptor.placement == Placement::kHost && send.tag >= 0 &&
             fits_in_frame(progress_.size)) {
    progress_.is_inline = true;
  } else if (pieces_requested_ != std::pair(send.tag, begun_)) {
    progress_.block = lend(blocks_, progress_.size);
    return progress_.block || !waits_for_room(send);
  }
  return true;
}

// Whether a send waits for the peer to release a block. Nothing else holds a forward-only step
// back, so it would fill the next stage's backlog. Internal messages must never be held up.
bool Sender::waits_for_room(const Send& send) const {
  const auto is_lent = [this](const auto& use) {
    return use.first < pool_bytes_ && use.second.lent;
  };
  const auto is_internal = [](const auto& other) { return other->tag < 0; };
  return send.step.is_forward_only() && !shared_.is_closing && progress_.size <= pool_bytes_ &&
         std::any_of(uses_.begin(), uses_.end(), is_lent) &&
         std::none_of(queue_.begin(), queue_.end(), is_internal);
}

// Returns a message's first frame. Dimensions that do not fit into it are posted beforehand.
Frame Sender::describe(const Send& send, FrameKind kind) {
  const Descriptor& descriptor = send.descriptor;
  Frame frame;
  frame.kind = FrameKind::kDims;
  for (const std::int64_t size : descriptor.shape) {
    if (frame.dim_count == Frame::kInlineDims) {
      shared_.post(frame);
      frame.dim_count = 0;
    }
    frame.dims[frame.dim_count++] = size;
  }
  frame.kind = kind;
  frame.tag = send.tag;
  frame.count = send.label.bits();
  frame.step = send.step;
  frame.placement = descriptor.placement;
  frame.dtype = descriptor.dtype;
  frame.item_bytes = descriptor.item_bytes;
  return frame;
}

// Returns the chunk size for a message. In shared memory the receiver's copy trails ours by one
// chunk, so a smaller message gets smaller chunks.
std::size_t Sender::chunk_length(std::size_t size) const {
  constexpr std::size_t kSmallest = 16 << 10;
  const std::size_t largest = shared_.transport->chunk_bytes();
  if (!shared_.transport->shares_memory()) return largest;
  return std::min(std::max(size / 16 / kSmallest * kSmallest, kSmallest), largest);
}

// Writes and posts a send's next chunk. Returns the pool space that the chunk takes, or 0 if the
// send must wait for room or for a GPU.
std::size_t Sender::advance(Send& send) {
  if (!send.under_way && !place(send)) return 0;
  if (progress_.is_inline) return advance_inline(send);
  const Transport& transport = *shared_.transport;
  const bool at_once = progress_.handed_over && transport.shares_memory() && !shared_.verify;
  const std::size_t left =
      (send.bytes_ready ? send.bytes_ready() : progress_.size) - progress_.sent;
  gpu_is_late_ = send.bytes_ready && left == 0;
  if (gpu_is_late_) return 0;
  // Several pieces must fit into the staging area, for the two copies to overlap.
  const std::size_t limit =
      std::min(chunk_length(progress_.size), progress_.block ? left : kStagingBytes / 4);
  const std::size_t length = at_once ? left : std::min(left, limit);
  const auto offset = progress_.block ? *progress_.block + progress_.sent : lend(staging_, length);
  if (!offset) return 0;
  const Extent chunk{*offset, length};
  fill(send, chunk);

  Frame frame;
  frame.kind = FrameKind::kData;
  if (!send.under_way && progress_.block) {
    frame = describe(send, FrameKind::kBeginBlock);
    begin(send, Route::kBlock);
  } else if (!send.under_way) {
    shared_.post(describe(send, FrameKind::kBeginPieces));
    begin(send, Route::kPieces);
  }
  frame.data = chunk;
  frame.checksum = progress_.checksum;
  // Pieces are urgent: the peer must copy one out to make room, even if it has no receive yet.
  const std::uint64_t number = shared_.post(frame, !progress_.block || send.tag == kUrgentTag);

  progress_.sent += length;
  if (progress_.sent == progress_.size) retire_front(number);
  return footprint(length);
}

std::size_t Sender::advance_inline(Send& send) {
  const std::size_t size = progress_.size;
  Frame frame = describe(send, FrameKind::kInline);
  frame.data.length = size;
  frame.checksum = shared_.move_bytes(frame.inline_bytes(), send.data, {0, size}, size);
  --inline_credits_;
  begin(send, Route::kRing);
  retire_front(shared_.post(frame));
  return footprint(size);
}

void Sender::begin(Send& send, Route route) {
  send.under_way = true;
  send.message = ++begun_;
  send.route = route_of(send.descriptor.placement, route);
}

// Moves the front send, whose frames are all posted, to `posted_`. It is done once `last_frame` is
// delivered.
void Sender::retire_front(std::uint64_t last_frame) {
  const Send& send = *queue_.front();
  if (send.tag >= 0) {
    ++shared_.stats.messages_sent;
    shared_.stats.bytes_sent += send.descriptor.tensor_bytes();
    const bool ticket = send.descriptor.placement == Placement::kDeviceTicket;
    shared_.stats.copies += progress_.handed_over || ticket || progress_.size == 0 ? 0 : 1;
  }
  posted_.push_back({last_frame, std::move(queue_.front())});
  queue_.pop_front();
}

void Sender::fill(const Send& send, const Extent& chunk) {
  std::byte* const place = shared_.transport->outbox().bytes.get() + chunk.offset;
  // A piece counts by its own size: the staging area is small, and should stay in the cache.
  progress_.checksum += shared_.move_bytes(
      progress_.handed_over ? nullptr : place, send.data + progress_.sent,
      {progress_.sent, chunk.length}, progress_.block ? progress_.size : chunk.length);
}

// Handles a kWaiting frame: the peer has seen `begun` messages, and wants the next in pieces if it
// has `tag`.
void Sender::on_waiting(std::int64_t tag, std::uint64_t begun) {
  pieces_requested_ = {tag, begun};
  if (queue_.empty() || begun + 1 != begun_) return;
  // The request crossed the message's first frame. If little has been sent, restart it in pieces.
  Send& send = *queue_.front();
  if (!send.under_way || send.tag != tag || !progress_.block || progress_.handed_over ||
      send.bytes_ready || progress_.sent > progress_.size / 8) {
    return;
  }
  shared_.post(FrameKind::kAbort, false);
  send.under_way = false;
  pieces_requested_ = {tag, begun_};
}

void Sender::on_delivered(std::uint64_t frames) {
  for (; !posted_.empty() && posted_.front().last_frame <= frames; posted_.pop_front()) {
    shared_.finish(posted_.front().send);
  }
}

void Sender::end(const Error& cause) {
  if (!ended_) ended_ = cause;
  for (const Posted& posted : std::exchange(posted_, {})) enqueue(posted.send);
  for (const auto& send : std::exchange(queue_, {})) enqueue(send);
}

void Sender::list_pending(std::vector<Record>& pending) const {
  for (const Posted& posted : posted_) Recorder::list(*posted.send, false, pending);
  for (const auto& send : queue_) Recorder::list(*send, is_peer_backlog_full(), pending);
}

Error Sender::why_stalled() const {
  if (!shared_.transport) return shared_.options.absence;
  if (peer_backlog_ == kOutOfMemory) return out_of_memory_error(shared_.peer_name());
  if (peer_backlog_) {
    return {Fault::kTimeout,
            shared_.peer_name() + "'s backlog of " + bytes_text(*peer_backlog_) +
                " is full of messages that it has not asked for",
            "Receive them there, or give it a larger backlog_bytes"};
  }
  if (must_poll()) {
    return {Fault::kTimeout, "the GPU has not finished computing the tensor",
            "Look for a stuck kernel or collective"};
  }
  return {Fault::kTimeout, shared_.peer_name() + " takes no data",
          "Check whether it is stopped or cut off, or pass a longer timeout"};
}

}  // namespace shm_tensor
