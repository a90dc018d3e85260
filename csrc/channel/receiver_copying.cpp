// The receiver's data path: copying or viewing a message's bytes, and releasing the inbox.

#include <algorithm>

#include "channel/receiver.h"

namespace shm_tensor {

// Queues a message for step() to advance.
void Receiver::schedule(const MessagePtr& message) {
  if (!std::exchange(message->in_run_queue, true)) runnable_.push_back(message);
}

// Pieces go from cache to cache, whereas a large block would go out to memory and come back.
void Receiver::ask_for_pieces(Receive& receive) {
  constexpr std::size_t kWorthwhile = 2 << 20;
  if (receive.out == nullptr || receive.under_way || receive.done || !shared_.transport ||
      !shared_.transport->shares_memory() || receive.expected->tensor_bytes() < kWorthwhile) {
    return;
  }
  receive.wants_pieces = true;
  Frame frame;
  frame.kind = FrameKind::kWaiting;
  frame.tag = receive.tag;
  frame.count = begun_;
  shared_.post(frame);
}

bool Receiver::step() {
  constexpr std::size_t kCostOfAMessage = 4096;
  std::size_t spent = 0;
  while (spent < shared_.transport->chunk_bytes() && !runnable_.empty()) {
    const MessagePtr message = std::move(runnable_.front());
    runnable_.pop_front();
    message->in_run_queue = false;
    spent += std::max(advance(message), kCostOfAMessage);
  }
  return spent > 0;
}

// Copies or views a message's next chunk, and completes its receive after the last one. Returns the
// number of bytes handled.
std::size_t Receiver::advance(const MessagePtr& pointer) {
  Message& message = *pointer;
  const bool may_move =
      message.is(State::kMatched) ||
      (message.is_in_pieces() && (message.is(State::kQueued) || message.is(State::kPolled)));
  if (!may_move || !find_room(pointer)) return 0;
  const bool is_view = message.memory == Memory::kView;

  const std::byte* source = shared_.transport->inbox().bytes.get();
  Extent chunk;
  if (message.is_inline) {
    source = message.inline_bytes.data();
    chunk.length = message.size;
  } else if (message.block) {
    chunk = {*message.block + message.consumed, message.arrived - message.consumed};
    if (!is_view || shared_.verify) {
      chunk.length = std::min<std::size_t>(chunk.length, shared_.transport->chunk_bytes());
    }
  } else if (!message.pieces.empty()) {
    chunk = message.pieces.front();
  }
  std::byte* to = nullptr;
  if (!is_view) {
    to = (message.buffer ? message.buffer.get() : message.receive->out) + message.consumed;
  }
  message.checksum +=
      shared_.move_bytes(to, source + chunk.offset, {message.consumed, chunk.length}, message.size);
  message.consumed += chunk.length;
  if (!message.pieces.empty()) {
    release(chunk);
    message.pieces.pop_front();
    // The sender takes a released piece to mean that the backlog has room, so tell it again.
    if (is_backlog_full()) report_full_backlog();
  }

  if (message.receive) {
    Arrival& arrival = message.receive->arrival;
    if (!arrival.payload) arrival.payload = message.buffer;
    arrival.length = message.consumed;
  }
  if (message.consumed < message.arrived || !message.pieces.empty()) {
    schedule(pointer);
  } else if (pointer != arriving_ && message.receive) {
    complete(message);
  }
  return chunk.length;
}

// Chooses where a message's bytes go. Returns false if they must stay in the inbox for now.
//
// In order of preference: the receive's `out`, a view of the block, or the heap. Heap memory for a
// message that no receive has asked for counts against the backlog's limit.
bool Receiver::find_room(const MessagePtr& pointer) {
  Message& message = *pointer;
  if (message.buffer) return true;
  const bool is_ticket = message.descriptor.placement == Placement::kDeviceTicket;
  if (message.receive && message.receive->out != nullptr && !is_ticket) return true;

  // Views may take three quarters of the pool at most, since callers can keep them for long.
  const std::size_t view_limit = shared_.transport->inbox().pool_bytes / 4 * 3;
  if (message.block &&
      (viewed_bytes_ == 0 || viewed_bytes_ + footprint(message.size) <= view_limit)) {
    message.buffer = make_view_({*message.block, message.size});
    message.memory = Memory::kView;
    viewed_bytes_ += footprint(message.size);
    return true;
  }

  const bool unasked = message.is(State::kQueued) && message.tag >= 0;
  const bool is_allowed = !unasked || backlog_ + message.backlog_cost() <= backlog_limit_;
  if (is_allowed) message.buffer = allocate_heap(message.size);
  if (message.buffer) {
    message.memory = unasked ? Memory::kBacklog : Memory::kHeap;
    if (unasked) backlog_ += message.backlog_cost();
    return true;
  }
  if (const std::shared_ptr<Receive> receive = message.receive) {
    put_back(pointer);
    finish(receive, Error(Fault::kOther, "there is no memory for its " + bytes_text(message.size),
                          "Free some and receive again"));
    return false;
  }
  // Its pieces stay in the staging area, and the sender waits once that is full.
  is_out_of_memory_ = is_allowed;
  message.become(State::kThrottled);
  throttled_.push_back(pointer);
  report_full_backlog();
  return false;
}

bool Receiver::is_backlog_full() const {
  return std::any_of(throttled_.begin(), throttled_.end(),
                     [](const MessagePtr& message) { return message->is(State::kThrottled); });
}

void Receiver::report_full_backlog() {
  shared_.post(FrameKind::kBacklogFull, false, {},
               is_out_of_memory_ ? kOutOfMemory : shared_.options.backlog_bytes);
}

// Takes a message out of the backlog's count, and resumes the throttled messages that now fit.
void Receiver::leave_backlog(Message& message) {
  if (message.memory == Memory::kBacklog) {
    message.memory = Memory::kHeap;
    backlog_ -= message.backlog_cost();
  }
  resume_throttled();
}

void Receiver::lift_backlog_limit() {
  backlog_limit_ = UINT64_MAX;
  resume_throttled();
}

void Receiver::resume_throttled() {
  for (std::uint64_t promised = backlog_; !throttled_.empty(); throttled_.pop_front()) {
    const MessagePtr& next = throttled_.front();
    if (!next->is(State::kThrottled)) continue;
    promised += next->backlog_cost();
    if (promised > backlog_limit_) break;
    next->become(State::kQueued);
    schedule(next);
  }
}

// Finishes the receive of a fully consumed message, with an error if the checksum differs.
void Receiver::complete(Message& message) {
  const std::shared_ptr<Receive> receive = std::move(message.receive);
  const bool is_view = message.memory == Memory::kView;
  if (message.block && !is_view) release({*message.block, message.size});
  if (message.is_inline) {
    --inline_messages_;
    return_credit();
  }
  message.buffer.reset();  // The receive has it.
  receive->progress = std::move(message.progress);
  message.become(State::kDelivered);
  if (message.checksum != message.senders_checksum) {
    return finish(receive, checksum_error());
  }
  if (message.tag >= 0) {
    ++shared_.stats.messages_received;
    shared_.stats.bytes_received += message.descriptor.tensor_bytes();
    const bool ticket = message.descriptor.placement == Placement::kDeviceTicket;
    shared_.stats.copies += is_view || ticket || message.size == 0 ? 0 : 1;
  }
  finish(receive);
}

void Receiver::return_view(Extent block) {
  viewed_bytes_ -= footprint(block.length);
  release(block);
}

// Returns a block or a piece to the sender. If the sender is gone, frees its pages instead.
void Receiver::release(Extent part) {
  if (sender_is_gone_) return shared_.transport->inbox().discard(part);
  shared_.post(FrameKind::kRelease, false, part);
}

// Returns the credit of an inline message. Credits go in batches, so a message costs one frame.
void Receiver::return_credit() {
  if (++credits_owed_ < kInlineCredits / 4 || sender_is_gone_) return;
  shared_.post(FrameKind::kCredit, false, {}, std::exchange(credits_owed_, 0));
}

}  // namespace shm_tensor
