// How a message's bytes leave the inbox.

#include <algorithm>

#include "channel/receiver.h"

namespace shm_tensor {

void Receiver::schedule(const MessagePtr& message) {
  message->parked = false;
  if (!std::exchange(message->scheduled, true)) runnable_.push_back(message);
}

// Pieces go from cache to cache, where a large block would go out to memory and come back.
void Receiver::ask_for_pieces(const Receive& receive) {
  if (receive.out == nullptr || receive.under_way || receive.done ||
      !link_.transport->shares_memory() || receive.expected->tensor_bytes() < kBeyondCache) {
    return;
  }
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
    message->scheduled = false;
    spent += std::max(advance(message), kCostOfAMessage);
  }
  return spent > 0;
}

std::size_t Receiver::advance(const MessagePtr& pointer) {
  Message& message = *pointer;
  if (message.dropped || (message.block && !message.taker) || !find_room(pointer)) return 0;

  const std::byte* const inbox = link_.transport->inbox().bytes.get();
  Extent chunk;
  if (message.block) {
    chunk = {*message.block + message.settled, message.arrived - message.settled};
    if (!message.viewed || link_.options.verify) {
      chunk.length = std::min<std::size_t>(chunk.length, link_.transport->chunk_bytes());
    }
  } else if (!message.pieces.empty()) {
    chunk = message.pieces.front();
  }
  std::byte* to = nullptr;
  if (!message.viewed) {
    to = (message.buffer ? message.buffer.get() : message.taker->out) + message.settled;
  }
  message.checksum +=
      link_.move_bytes(to, inbox + chunk.offset, {message.settled, chunk.length}, message.size);
  message.settled += chunk.length;
  if (!message.pieces.empty()) {
    release(chunk.offset);
    message.pieces.pop_front();
  }

  if (message.taker) {
    Arrival& arrival = message.taker->arrival;
    if (!arrival.payload) arrival.payload = message.buffer;
    arrival.length = message.settled;
  }
  if (message.settled < message.arrived || !message.pieces.empty()) {
    schedule(pointer);
  } else if (message.whole && message.taker) {
    complete(message);
  }
  return chunk.length;
}

// Decides where the bytes go. False if they must stay where they are for now.
bool Receiver::find_room(const MessagePtr& pointer) {
  Message& message = *pointer;
  if (message.buffer) return true;
  const bool is_ticket = message.descriptor.placement == Placement::kDeviceTicket;
  if (message.taker && message.taker->out != nullptr && !is_ticket) return true;

  // Callers may keep views for long, so a quarter of the pool stays free of them.
  const std::size_t view_limit = link_.transport->inbox().pool_bytes / 4 * 3;
  if (message.block &&
      (viewed_bytes_ == 0 || viewed_bytes_ + footprint(message.size) <= view_limit)) {
    message.buffer = make_view_({*message.block, message.size});
    message.viewed = true;
    viewed_bytes_ += footprint(message.size);
    return true;
  }

  const bool unasked = !message.taker && !message.wanted && message.tag >= 0;
  if (!unasked || backlog_ + message.backlog_cost() <= link_.options.backlog_bytes) {
    message.buffer = allocate_heap(message.size);
  }
  if (message.buffer) {
    message.in_backlog = unasked;
    if (unasked) backlog_ += message.backlog_cost();
    return true;
  }
  if (const std::shared_ptr<Receive> taker = message.taker) {
    put_back(pointer);
    finish(taker, Error(Fault::kOther, "there is no memory for its " + bytes_text(message.size) +
                                           ". Free some and receive again"));
    return false;
  }
  // Its pieces stay in the staging area, and the sender waits once that is full.
  message.parked = true;
  parked_.push_back(pointer);
  link_.post(FrameKind::kBacklogFull, false, {}, link_.options.backlog_bytes);
  return false;
}

void Receiver::leave_backlog(Message& message) {
  if (std::exchange(message.in_backlog, false)) backlog_ -= message.backlog_cost();
  for (std::uint64_t promised = backlog_; !parked_.empty(); parked_.pop_front()) {
    const MessagePtr& next = parked_.front();
    if (!next->parked) continue;
    promised += next->backlog_cost();
    if (promised > link_.options.backlog_bytes) break;
    schedule(next);
  }
}

void Receiver::complete(Message& message) {
  const std::shared_ptr<Receive> taker = std::move(message.taker);
  if (message.block && !message.viewed) release(*message.block);
  message.buffer.reset();  // The taker has it.
  message.dropped = true;
  if (message.checksum != message.senders_checksum) {
    return finish(taker, Error(Fault::kIntegrity, kChecksumMismatch));
  }
  if (message.tag >= 0) {
    ++link_.stats.messages_received;
    link_.stats.bytes_received += message.descriptor.tensor_bytes();
    const bool ticket = message.descriptor.placement == Placement::kDeviceTicket;
    link_.stats.copies += message.viewed || ticket || message.size == 0 ? 0 : 1;
  }
  finish(taker);
}

void Receiver::return_view(Extent block) {
  viewed_bytes_ -= footprint(block.length);
  if (!ended_) release(block.offset);
}

}  // namespace shm_tensor
