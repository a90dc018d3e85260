// Which receive gets which message.

#include <algorithm>

#include "channel/receiver.h"

namespace shm_tensor {

Receiver::Receiver(Link& link, MakeView make_view)
    : link_(link), make_view_(std::move(make_view)) {}

void Receiver::start(const std::shared_ptr<Receive>& receive) {
  ++unfinished_;
  receive->direction = Direction::kReceive;
  receive->any_source = receive->claim != nullptr;
  if (receive->started == Clock::time_point()) receive->started = link_.recorder.now();
  const auto tag = tags_.try_emplace(receive->tag).first;
  tag->second.line_of(*receive).push_back(receive);
  match(tag);
}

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
    if (receive->claim && !receive->claim->take(link_.options.peer)) {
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
  if (!cause) return link_.finish(receive);
  link_.discard(std::move(receive->arrival.payload));
  link_.finish(receive, link_.explain(kReceiving, *receive, *cause));
}

// A receive from any source leaves its record on the channel that served it, and on no other.
void Receiver::withdraw(const std::shared_ptr<Receive>& receive, const Error& cause) {
  --unfinished_;
  matched_.erase(receive.get());
  link_.discard(std::move(receive->arrival.payload));
  const bool is_served = receive->claim && receive->claim->is_taken();
  link_.finish(receive, link_.explain(kReceiving, *receive, cause),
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

void Receiver::put_back(const MessagePtr& message) {
  if (!message->buffer && message->block) {
    message->settled = 0;
    message->checksum = 0;
  } else if (!message->buffer && message->settled > 0) {
    // The pieces that went to `out` exist nowhere else.
    message->buffer = allocate_heap(message->size);
    if (!message->buffer) throw std::bad_alloc();
    message->memory = Memory::kHeap;
    std::memcpy(message->buffer.get(), message->receive->out, message->settled);
  }
  message->came = message->receive->started;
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
  if (message->is(State::kParked)) {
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
  if (shut_) {
    arriving_->become(State::kDropped);
  } else {
    const auto tag = tags_.try_emplace(frame.tag).first;
    tag->second.messages.push_back(arriving_);
    match(tag);
  }
  if (!arriving_->receive) arriving_->came = link_.recorder.now();
  if (frame.kind != FrameKind::kBeginPieces) on_data(frame, reader);
}

void Receiver::on_data(const Frame& frame, const FrameReader& reader) {
  const MessagePtr message = reader.in_message() ? arriving_ : std::move(arriving_);
  message->arrived += frame.data.length;
  message->senders_checksum = frame.checksum;
  if (message->is_in_pieces()) message->pieces.push_back(frame.data);
  if (message->is(State::kDropped)) return drop(message);
  if (message->is_in_pieces() ? !message->is(State::kParked) : message->is(State::kMatched)) {
    schedule(message);
  }
  link_.needs_attention |= !arriving_ && message->tag == kUrgentTag;
}

void Receiver::on_abort() {
  const MessagePtr message = std::move(arriving_);
  if (message->is(State::kDropped)) return drop(message);
  const auto tag = tags_.try_emplace(message->tag).first;
  if (const std::shared_ptr<Receive> receive = std::move(message->receive)) {
    matched_.erase(receive.get());
    receive->under_way = false;
    receive->message = 0;
    link_.discard(std::move(receive->arrival.payload));
    receive->arrival.length = 0;
    tag->second.receives.push_front(receive);
  } else {
    tag->second.messages.remove(message);
  }
  drop(message);
  match(tag);
}

// Gives back all that the message has of the inbox. A block goes once the sender is done with it.
void Receiver::drop(const MessagePtr& message) {
  message->become(State::kDropped);
  if (std::exchange(message->is_inline, false)) --inline_messages_;
  for (const Extent& piece : std::exchange(message->pieces, {})) release(piece);
  if (message->block && message != arriving_) {
    if (message->memory != Memory::kView) release({*message->block, message->size});
    message->block.reset();
  }
  // Until then a view must live on, because its end releases the block.
  if (!message->block) link_.discard(std::move(message->buffer));
  leave_backlog(*message);
}

void Receiver::end(const Error& cause) {
  sender_is_gone_ = true;
  if (!ended_) ended_ = cause;
  if (arriving_) on_abort();
  for (auto tag = tags_.begin(); tag != tags_.end();) match(tag++);
}

void Receiver::shut(const Error& cause) {
  shut_ = true;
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
