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
  Receive::Place& place = receive->place;
  if (place.last_served && *place.last_served > place.number) {
    return finish(
        receive,
        Error(Fault::kOther,
              "it timed out, and a later receive with this tag has taken its message since",
              "After a timeout, wait for one tag's receives in the order posted"));
  }
  if (place.number == 0) place.number = ++places_;
  const auto tag = tags_.try_emplace(receive->tag).first;
  Line& line = tag->second.line_of(*receive);
  if (!receive->claim && !line.empty() && !place.last_served) {
    auto& shared = line.back()->place.last_served;
    place.last_served = shared ? shared : shared = std::make_shared<std::uint64_t>(0);
  }
  const auto is_earlier = [&](const auto& other) { return other->place.number < place.number; };
  line.insert(std::find_if(line.rbegin(), line.rend(), is_earlier).base(), receive);
  tag->second.is_held = false;
  match(tag);
}

// Returns why a receive must leave a message to the next one, if it must.
std::optional<Error> Receiver::why_refused(Receive& receive, const Message& message) const {
  if (message.step.conflicts_with(receive.step)) {
    return Error(Fault::kOther,
                 "the stages disagree on the number of microbatches: " + shared_.peer_name() +
                     " runs " + message.step.text() + ", and this rank " + receive.step.text(),
                 "Run the same steps on every stage, each with the same num_microbatches");
  }
  receive.is_unfit = !receive.accepts(message.descriptor);
  if (receive.is_unfit) return Error(Fault::kInvalid, "`out` does not fit the message");
  return std::nullopt;
}

// Pairs one tag's queued messages with its pending receives, each in order of arrival.
//
// A receive fails, and leaves the message for the next one, if its `out` does not fit or another
// channel has won its claim. Once the channel has ended, receives with no message left fail too. An
// empty queue is erased, so `tag` may be invalid afterwards.
void Receiver::match(Tags::iterator tag) {
  auto& [messages, receives, shared_receives, is_held] = tag->second;
  is_held &= !receives.empty() && !closed_;
  while (!is_held && (!messages.empty() || ended_)) {
    auto& line = receives.empty() ? shared_receives : receives;
    if (line.empty()) break;
    const std::shared_ptr<Receive> receive = std::move(line.front());
    line.pop_front();
    if (messages.empty()) {
      finish(receive, ended_);
      continue;
    }
    if (receive->claim && !receive->claim->take(shared_.options.peer)) {
      withdraw(receive, Error(Fault::kOther, "another rank's message came first"), true);
      continue;
    }
    receive->claim.reset();
    const MessagePtr message = messages.front();
    receive->descriptor = message->descriptor;
    if (const auto refusal = why_refused(*receive, *message)) {
      finish(receive, refusal);
      continue;
    }
    messages.pop_front();
    if (const auto& last = receive->place.last_served)
      *last = std::max(*last, receive->place.number);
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
void Receiver::withdraw(const std::shared_ptr<Receive>& receive, const Error& cause,
                        bool leaves_record) {
  --unfinished_;
  matched_.erase(receive.get());
  shared_.discard(std::move(receive->arrival.payload));
  receive->is_withdrawn = true;
  const bool is_served = receive->claim && receive->claim->is_taken();
  shared_.finish(
      receive, shared_.explain(kReceiving, *receive, cause),
      is_served || !leaves_record ? std::nullopt : std::optional(RecordState::kWithdrawn));
}

void Receiver::cancel(const std::shared_ptr<Receive>& receive, bool leaves_record) {
  if (const auto matched = matched_.find(receive.get()); matched != matched_.end()) {
    put_back(MessagePtr(matched->second));
  } else {
    const auto tag = tags_.find(receive->tag);
    tag->second.line_of(*receive).remove(receive);
    match(tag);
  }
  withdraw(receive, Error(Fault::kOther, "the receive was cancelled"), leaves_record);
}

void Receiver::hold(std::int64_t tag) {
  const auto found = tags_.find(tag);
  if (found == tags_.end()) return;
  const Line& line = found->second.receives;
  found->second.is_held =
      std::none_of(line.begin(), line.end(), [](const auto& one) { return one->waiters > 0; });
}

void Receiver::resume(std::int64_t tag) {
  const auto found = tags_.find(tag);
  if (found != tags_.end() && std::exchange(found->second.is_held, false)) match(found);
}

void Receiver::give_back(Receive& receive) {
  if (closed_) return;
  const auto message = std::make_shared<Message>();
  static_cast<Subject&>(*message) = receive;
  message->number = receive.message;
  message->arrived_at = receive.started;
  message->descriptor = receive.descriptor;
  message->size = message->arrived = message->consumed = receive.arrival.length;
  message->buffer = std::exchange(receive.arrival, {}).payload;
  message->memory = Memory::kHeap;
  message->progress = std::move(receive.progress);
  receive.place.last_served.reset();  // Its message is still there, whatever was served since.
  --shared_.stats.messages_received;
  shared_.stats.bytes_received -= receive.descriptor.tensor_bytes();
  requeue(message);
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
  requeue(message);
}

void Receiver::requeue(const MessagePtr& message) {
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
  arriving_->step = frame.step;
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
  shared_.discard(std::move(message->progress));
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
