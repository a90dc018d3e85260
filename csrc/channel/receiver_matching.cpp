// The receiver's matching: which receive gets which message.

#include <algorithm>

#include "channel/receiver.h"

namespace shm_tensor {

Receiver::Receiver(SharedState& shared, MakeView make_view)
    : shared_(shared),
      make_view_(std::move(make_view)),
      backlog_limit_(shared.options.backlog_bytes) {}

void Receiver::start(const std::shared_ptr<Receive>& receive) {
  ++unfinished_;
  receive->direction = Direction::kReceive;
  receive->any_source = receive->claim != nullptr;
  if (receive->started == Clock::time_point()) receive->started = shared_.recorder.now();
  const auto tag = tags_.try_emplace(receive->tag).first;
  tag->second.line_of(*receive).push_back(receive);
  match(tag);
}

// Pairs one tag's queued messages with its pending receives, each in order of arrival.
//
// A receive fails, and leaves the message for the next one, if its `out` does not fit or another
// channel has won its claim. Once the channel has ended, receives with no message left fail too. An
// empty queue is erased, so `tag` may be invalid afterwards.
void Receiver::match(Tags::iterator tag) {
  auto& [messages, receives, shared_receives] = tag->second;
  while (!messages.empty() || ended_) {
    auto& line = receives.empty() ? shared_receives : receives;
    if (line.empty()) break;
    const std::shared_ptr<Receive> receive = std::move(line.front());
    line.pop_front();
    if (messages.empty()) {
      finish(receive, ended_);
      continue;
    }
    if (receive->claim && !receive->claim->take(shared_.options.peer)) {
      withdraw(receive, Error(Fault::kOther, "another rank's message came first"));
      continue;
    }
    receive->claim.reset();
    const MessagePtr message = messages.front();
    receive->descriptor = message->descriptor;
    if (!receive->accepts(message->descriptor)) {
      finish(receive, Error(Fault::kInvalid, "`out` does not fit the message"));
      continue;
    }
    messages.pop_front();
    receive->under_way = true;
    receive->message = message->number;
    receive->route = message->route();
    message->become(State::kMatched);
    message->receive = receive;
    matched_.emplace(receive.get(), message);
    leave_backlog(*message);
    schedule(message);
  }
  if (messages.empty() && receives.empty() && shared_receives.empty()) tags_.erase(tag);
}

void Receiver::finish(const std::shared_ptr<Receive>& receive, const std::optional<Error>& cause) {
  --unfinished_;
  matched_.erase(receive.get());
  if (!cause) return shared_.finish(receive);
  shared_.discard(std::move(receive->arrival.payload));
  shared_.finish(receive, shared_.explain(kReceiving, *receive, *cause));
}

// Ends a receive as withdrawn. An any-source receive that another channel served leaves no record.
void Receiver::withdraw(const std::shared_ptr<Receive>& receive, const Error& cause) {
  --unfinished_;
  matched_.erase(receive.get());
  shared_.discard(std::move(receive->arrival.payload));
  const bool is_served = receive->claim && receive->claim->is_taken();
  shared_.finish(receive, shared_.explain(kReceiving, *receive, cause),
                 is_served ? std::nullopt : std::optional(RecordState::kWithdrawn));
}

void Receiver::cancel(const std::shared_ptr<Receive>& receive) {
  if (const auto matched = matched_.find(receive.get()); matched != matched_.end()) {
    put_back(MessagePtr(matched->second));
  } else {
    const auto tag = tags_.find(receive->tag);
    tag->second.line_of(*receive).remove(receive);
    match(tag);
  }
  withdraw(receive, Error(Fault::kOther, "the receive was cancelled"));
}

bool Receiver::has_successor(const Receive& receive) const {
  const auto tag = tags_.find(receive.tag);
  if (receive.claim || tag == tags_.end() || tag->second.receives.empty()) return false;
  return tag->second.receives.back().get() != &receive;
}

// Unmatches a message, and requeues it at the front of its tag.
void Receiver::put_back(const MessagePtr& message) {
  if (!message->buffer && message->block) {
    message->consumed = 0;
    message->checksum = 0;
  } else if (!message->buffer && message->consumed > 0) {
    // The pieces that went to `out` exist nowhere else.
    message->buffer = allocate_heap(message->size);
    if (!message->buffer) throw std::bad_alloc();
    message->memory = Memory::kHeap;
    std::memcpy(message->buffer.get(), message->receive->out, message->consumed);
  }
  message->arrived_at = message->receive->started;
  message->receive.reset();
  message->become(State::kQueued);
  const auto tag = tags_.try_emplace(message->tag).first;
  tag->second.messages.push_front(message);
  match(tag);
}

bool Receiver::has_message(std::int64_t tag) {
  const auto found = tags_.find(tag);
  if (found == tags_.end() || found->second.messages.empty()) return ended_.has_value();
  const MessagePtr& message = found->second.messages.front();
  if (message->is(State::kThrottled)) {
    message->become(State::kPolled);
    schedule(message);
  }
  return message != arriving_;
}

void Receiver::on_begin(const Frame& frame, FrameReader& reader) {
  arriving_ = std::make_shared<Message>();
  arriving_->tag = frame.tag;
  arriving_->label = Label(frame.count);
  arriving_->number = ++begun_;
  arriving_->descriptor = reader.take_descriptor();
  arriving_->size = reader.payload_bytes();
  if (frame.kind == FrameKind::kBeginBlock) arriving_->block = frame.data.offset;
  if (frame.kind == FrameKind::kInline) {
    if (++inline_messages_ > kInlineCredits) throw_malformed("a message without credit");
    arriving_->is_inline = true;
    std::memcpy(arriving_->inline_bytes.data(), frame.inline_bytes(), arriving_->size);
  }
  if (closed_) {
    arriving_->become(State::kDropped);
  } else {
    const auto tag = tags_.try_emplace(frame.tag).first;
    tag->second.messages.push_back(arriving_);
    match(tag);
  }
  if (!arriving_->receive) arriving_->arrived_at = shared_.recorder.now();
  if (frame.kind != FrameKind::kBeginPieces) on_data(frame, reader);
}

void Receiver::on_data(const Frame& frame, const FrameReader& reader) {
  const MessagePtr message = reader.in_message() ? arriving_ : std::move(arriving_);
  message->arrived += frame.data.length;
  message->senders_checksum = frame.checksum;
  if (message->is_in_pieces()) message->pieces.push_back(frame.data);
  if (message->is(State::kDropped)) return drop(message);
  if (message->is_in_pieces() ? !message->is(State::kThrottled) : message->is(State::kMatched)) {
    schedule(message);
  }
  shared_.control_is_due |= !arriving_ && message->tag == kUrgentTag;
}

// Drops the arriving message, which the sender has withdrawn. Its receive, if any, is first in line
// for the next one.
void Receiver::on_abort() {
  const MessagePtr message = std::move(arriving_);
  if (message->is(State::kDropped)) return drop(message);
  const auto tag = tags_.try_emplace(message->tag).first;
  if (const std::shared_ptr<Receive> receive = std::move(message->receive)) {
    matched_.erase(receive.get());
    receive->under_way = false;
    receive->message = 0;
    shared_.discard(std::move(receive->arrival.payload));
    receive->arrival.length = 0;
    tag->second.receives.push_front(receive);
  } else {
    tag->second.messages.remove(message);
  }
  drop(message);
  match(tag);
}

// Drops a message, and releases its part of the inbox. A block that is still being written is
// released by a later call, once the sender has finished or aborted it.
void Receiver::drop(const MessagePtr& message) {
  message->become(State::kDropped);
  if (std::exchange(message->is_inline, false)) --inline_messages_;
  for (const Extent& piece : std::exchange(message->pieces, {})) release(piece);
  if (message->block && message != arriving_) {
    if (message->memory != Memory::kView) release({*message->block, message->size});
    message->block.reset();
  }
  // Keep a view of an unfinished block: destroying it would release the block.
  if (!message->block) shared_.discard(std::move(message->buffer));
  leave_backlog(*message);
}

void Receiver::end(const Error& cause) {
  sender_is_gone_ = true;
  if (!ended_) ended_ = cause;
  if (arriving_) on_abort();
  for (auto tag = tags_.begin(); tag != tags_.end();) match(tag++);
}

void Receiver::close(const Error& cause) {
  closed_ = true;
  ended_ = cause;
  for (const auto& [receive, message] : std::exchange(matched_, {})) {
    finish(std::exchange(message->receive, nullptr), cause);
    drop(message);
  }
  for (auto tag = tags_.begin(); tag != tags_.end();) {
    for (const MessagePtr& message : std::exchange(tag->second.messages, {})) drop(message);
    match(tag++);
  }
}

}  // namespace shm_tensor
