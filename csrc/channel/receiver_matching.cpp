// Which receive gets which message.

#include <algorithm>

#include "channel/receiver.h"

namespace shm_tensor {

Receiver::Receiver(Link& link, MakeView make_view)
    : link_(link), make_view_(std::move(make_view)) {}

void Receiver::start(const std::shared_ptr<Receive>& receive) {
  ++unfinished_;
  const auto tag = tags_.try_emplace(receive->tag).first;
  tag->second.receives.push_back(receive);
  match(tag);
}

void Receiver::match(Tags::iterator tag) {
  auto& [messages, receives] = tag->second;
  for (; !receives.empty() && (!messages.empty() || ended_); receives.pop_front()) {
    const std::shared_ptr<Receive>& receive = receives.front();
    if (messages.empty()) {
      finish(receive, ended_);
      continue;
    }
    const MessagePtr message = messages.front();
    receive->descriptor = message->descriptor;
    if (receive->expected && !receive->expected->same_tensor_type(message->descriptor)) {
      finish(receive, Error(Fault::kInvalid, "`out` does not fit the message"));
      continue;
    }
    messages.pop_front();
    receive->under_way = true;
    message->taker = receive;
    matched_.emplace(receive.get(), message);
    leave_backlog(*message);
    schedule(message);
  }
  if (messages.empty() && receives.empty()) tags_.erase(tag);
}

void Receiver::finish(const std::shared_ptr<Receive>& receive, const std::optional<Error>& cause) {
  --unfinished_;
  matched_.erase(receive.get());
  if (!cause) return link_.finish(receive);
  link_.discard(std::move(receive->arrival.payload));
  link_.finish(receive, link_.explain(kReceiving, receive->tag, *cause));
}

void Receiver::cancel(const std::shared_ptr<Receive>& receive) {
  if (const auto matched = matched_.find(receive.get()); matched != matched_.end()) {
    put_back(MessagePtr(matched->second));
  } else {
    const auto tag = tags_.find(receive->tag);
    tag->second.receives.remove(receive);
    match(tag);
  }
  finish(receive, Error(Fault::kOther, "the receive was cancelled"));
}

void Receiver::put_back(const MessagePtr& message) {
  const std::shared_ptr<Receive> taker = std::move(message->taker);
  if (!message->buffer && message->block) {
    message->settled = 0;
    message->checksum = 0;
  } else if (!message->buffer && message->settled > 0) {
    // The pieces that went to `out` exist nowhere else.
    message->buffer = allocate_heap(message->size);
    if (!message->buffer) throw std::bad_alloc();
    std::memcpy(message->buffer.get(), taker->out, message->settled);
  }
  const auto tag = tags_.try_emplace(message->tag).first;
  tag->second.messages.push_front(message);
  match(tag);
}

bool Receiver::has_message(std::int64_t tag) {
  const auto found = tags_.find(tag);
  if (found == tags_.end() || found->second.messages.empty()) return ended_.has_value();
  const MessagePtr& message = found->second.messages.front();
  if (message->parked) {
    message->wanted = true;
    schedule(message);
  }
  return message->whole;
}

void Receiver::on_begin(const Frame& frame, FrameReader& reader) {
  ++begun_;
  current_ = std::make_shared<Message>();
  current_->tag = frame.tag;
  current_->descriptor = reader.take_descriptor();
  current_->size = reader.payload_bytes();
  current_->dropped = shut_;
  if (frame.kind == FrameKind::kBeginBlock) current_->block = frame.data.offset;
  if (!shut_) {
    const auto tag = tags_.try_emplace(frame.tag).first;
    tag->second.messages.push_back(current_);
    match(tag);
  }
  if (current_->block) on_data(frame, reader);
}

void Receiver::on_data(const Frame& frame, const FrameReader& reader) {
  Message& message = *current_;
  message.arrived += frame.data.length;
  message.senders_checksum = frame.checksum;
  message.whole = !reader.in_message();
  if (!message.block) message.pieces.push_back(frame.data);
  if (!message.parked && (message.taker || !message.block)) schedule(current_);
  if (message.dropped) drop(current_);
  if (!message.whole) return;
  link_.needs_attention |= message.tag == kUrgentTag;
  current_.reset();
}

void Receiver::on_abort() {
  const MessagePtr message = std::move(current_);
  message->whole = true;
  if (message->dropped) return drop(message);
  const auto tag = tags_.try_emplace(message->tag).first;
  if (const std::shared_ptr<Receive> taker = std::move(message->taker)) {
    matched_.erase(taker.get());
    taker->under_way = false;
    link_.discard(std::move(taker->arrival.payload));
    taker->arrival.length = 0;
    tag->second.receives.push_front(taker);
  } else {
    tag->second.messages.remove(message);
  }
  drop(message);
  match(tag);
}

// Gives back all that the message has of the inbox. A block goes once the sender is done with it.
void Receiver::drop(const MessagePtr& message) {
  message->dropped = true;
  message->parked = false;
  for (const Extent& piece : std::exchange(message->pieces, {})) release(piece.offset);
  if (message->block && message->whole) {
    if (!message->viewed) release(*message->block);
    message->block.reset();
  }
  // Until then a view must live on, because its end releases the block.
  if (!message->block) link_.discard(std::move(message->buffer));
  leave_backlog(*message);
}

void Receiver::end(const Error& cause) {
  if (ended_) return;
  ended_ = cause;
  if (current_) on_abort();
  for (auto tag = tags_.begin(); tag != tags_.end();) match(tag++);
}

void Receiver::shut(const Error& cause) {
  shut_ = true;
  ended_ = cause;
  for (const auto& [receive, message] : std::exchange(matched_, {})) {
    finish(std::exchange(message->taker, nullptr), cause);
    drop(message);
  }
  for (auto tag = tags_.begin(); tag != tags_.end();) {
    for (const MessagePtr& message : std::exchange(tag->second.messages, {})) drop(message);
    match(tag++);
  }
}

std::string Receiver::why_stalled(const Receive& receive) const {
  const std::string peer = link_.peer_name();
  if (receive.under_way) {
    return peer +
           " began the message and did not finish it. Check whether it is stopped or cut off";
  }
  if (std::any_of(parked_.begin(), parked_.end(), [](const MessagePtr& m) { return m->parked; })) {
    return peer + " has to wait, because the backlog of " +
           bytes_text(link_.options.backlog_bytes) +
           " here is full of messages with other tags. Receive those first, or pass a larger "
           "backlog_bytes";
  }
  std::string others;
  int listed = 0;
  for (const auto& [tag, queue] : tags_) {
    if (tag < 0 || queue.messages.empty()) continue;
    if (++listed > 5) break;
    others +=
        (listed == 1 ? " Messages are waiting with other tags: " : ", ") + std::to_string(tag);
  }
  return peer + " has sent nothing with this tag. Check that it gets to its send, or pass a " +
         "longer timeout." + others;
}

}  // namespace shm_tensor
