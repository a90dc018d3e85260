// How a message's bytes leave the inbox.

#include <algorithm>

#include "channel/receiver.h"

namespace shm_tensor {

void Receiver::schedule(const MessagePtr& message) {
  if (!std::exchange(message->in_run_queue, true)) runnable_.push_back(message);
}

// Pieces go from cache to cache, where a large block would go out to memory and come back.
void Receiver::ask_for_pieces(Receive& receive) {
  constexpr std::size_t kWorthwhile = 2 << 20;
  if (receive.out == nullptr || receive.under_way || receive.done ||
      !link_.transport->shares_memory() || receive.expected->tensor_bytes() < kWorthwhile) {
    return;
  }
  receive.wants_pieces = true;
  Frame frame;
  frame.kind = FrameKind::kWaiting;
  frame.tag = receive.tag;
  frame.count = begun_;
  link_.post(frame);
}

bool Receiver::step() {
  constexpr std::size_t kCostOfAMessage = 4096;
  std::size_t spent = 0;
  while (spent < link_.transport->chunk_bytes() && !runnable_.empty()) {
    const MessagePtr message = std::move(runnable_.front());
    runnable_.pop_front();
    message->in_run_queue = false;
    spent += std::max(advance(message), kCostOfAMessage);
  }
  return spent > 0;
}

std::size_t Receiver::advance(const MessagePtr& pointer) {
  Message& message = *pointer;
  const bool may_move =
      message.is(State::kMatched) ||
      (message.is_in_pieces() && (message.is(State::kQueued) || message.is(State::kPolled)));
  if (!may_move || !find_room(pointer)) return 0;
  const bool is_view = message.memory == Memory::kView;

  const std::byte* source = link_.transport->inbox().bytes.get();
  Extent chunk;
  if (message.is_inline) {
    source = message.inline_bytes.data();
    chunk.length = message.size;
  } else if (message.block) {
    chunk = {*message.block + message.settled, message.arrived - message.settled};
    if (!is_view || link_.options.verify) {
      chunk.length = std::min<std::size_t>(chunk.length, link_.transport->chunk_bytes());
    }
  } else if (!message.pieces.empty()) {
    chunk = message.pieces.front();
  }
  std::byte* to = nullptr;
  if (!is_view) {
    to = (message.buffer ? message.buffer.get() : message.receive->out) + message.settled;
  }
  message.checksum +=
      link_.move_bytes(to, source + chunk.offset, {message.settled, chunk.length}, message.size);
  message.settled += chunk.length;
  if (!message.pieces.empty()) {
    release(chunk);
    message.pieces.pop_front();
    // The sender takes a release as a sign of room.
    if (has_parked_message()) report_full_backlog();
  }

  if (message.receive) {
    Arrival& arrival = message.receive->arrival;
    if (!arrival.payload) arrival.payload = message.buffer;
    arrival.length = message.settled;
  }
  if (message.settled < message.arrived || !message.pieces.empty()) {
    schedule(pointer);
  } else if (pointer != arriving_ && message.receive) {
    complete(message);
  }
  return chunk.length;
}

// Decides where the bytes go. False if they must stay where they are for now.
bool Receiver::find_room(const MessagePtr& pointer) {
  Message& message = *pointer;
  if (message.buffer) return true;
  const bool is_ticket = message.descriptor.placement == Placement::kDeviceTicket;
  if (message.receive && message.receive->out != nullptr && !is_ticket) return true;

  // Callers may keep views for long, so a quarter of the pool stays free of them.
  const std::size_t view_limit = link_.transport->inbox().pool_bytes / 4 * 3;
  if (message.block &&
      (viewed_bytes_ == 0 || viewed_bytes_ + footprint(message.size) <= view_limit)) {
    message.buffer = make_view_({*message.block, message.size});
    message.memory = Memory::kView;
    viewed_bytes_ += footprint(message.size);
    return true;
  }

  const bool unasked = message.is(State::kQueued) && message.tag >= 0;
  if (!unasked || backlog_ + message.backlog_cost() <= link_.options.backlog_bytes) {
    message.buffer = allocate_heap(message.size);
  }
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
  message.become(State::kParked);
  parked_.push_back(pointer);
  report_full_backlog();
  return false;
}

bool Receiver::has_parked_message() const {
  return std::any_of(parked_.begin(), parked_.end(),
                     [](const MessagePtr& message) { return message->is(State::kParked); });
}

void Receiver::report_full_backlog() {
  link_.post(FrameKind::kBacklogFull, false, {}, link_.options.backlog_bytes);
}

void Receiver::leave_backlog(Message& message) {
  if (message.memory == Memory::kBacklog) {
    message.memory = Memory::kHeap;
    backlog_ -= message.backlog_cost();
  }
  for (std::uint64_t promised = backlog_; !parked_.empty(); parked_.pop_front()) {
    const MessagePtr& next = parked_.front();
    if (!next->is(State::kParked)) continue;
    promised += next->backlog_cost();
    if (promised > link_.options.backlog_bytes) break;
    next->become(State::kQueued);
    schedule(next);
  }
}

void Receiver::complete(Message& message) {
  const std::shared_ptr<Receive> receive = std::move(message.receive);
  const bool is_view = message.memory == Memory::kView;
  if (message.block && !is_view) release({*message.block, message.size});
  if (message.is_inline) {
    --inline_messages_;
    return_credit();
  }
  message.buffer.reset();  // The receive has it.
  message.become(State::kDelivered);
  if (message.checksum != message.senders_checksum) {
    return finish(receive, checksum_error());
  }
  if (message.tag >= 0) {
    ++link_.stats.messages_received;
    link_.stats.bytes_received += message.descriptor.tensor_bytes();
    const bool ticket = message.descriptor.placement == Placement::kDeviceTicket;
    link_.stats.copies += is_view || ticket || message.size == 0 ? 0 : 1;
  }
  finish(receive);
}

void Receiver::return_view(Extent block) {
  viewed_bytes_ -= footprint(block.length);
  release(block);
}

// Gives a block or a piece back to the sender or, once that is gone, to the system.
void Receiver::release(Extent part) {
  if (sender_is_gone_) return link_.transport->inbox().discard(part);
  link_.post(FrameKind::kRelease, false, part);
}

// Credits go back in batches, so that a small message costs one frame.
void Receiver::return_credit() {
  if (++credits_owed_ < kInlineCredits / 4 || sender_is_gone_) return;
  link_.post(FrameKind::kCredit, false, {}, std::exchange(credits_owed_, 0));
}

}  // namespace shm_tensor
