// Describes the receiver's state, for errors and records.

#include "channel/receiver.h"

namespace shm_tensor {

Error Receiver::why_stalled(const Receive& receive) const {
  if (!shared_.transport) return shared_.options.absence;
  const std::string peer = shared_.peer_name();
  if (receive.under_way) {
    return {Fault::kTimeout, peer + " began the message and did not finish it",
            "Check whether it is stopped, cut off, or has timed out itself"};
  }
  if (is_backlog_full()) {
    if (is_out_of_memory_) return out_of_memory_error("this rank");
    return {Fault::kTimeout,
            peer + " has to wait, because the backlog of " +
                bytes_text(shared_.options.backlog_bytes) +
                " here is full of messages with other tags",
            "Receive those first, or pass a larger backlog_bytes"};
  }
  std::string others;
  int listed = 0;
  for (const auto& [tag, queue] : tags_) {
    if (tag < 0 || queue.messages.empty()) continue;
    if (++listed > 5) break;
    others +=
        (listed == 1 ? ". Messages are waiting with other tags: " : ", ") + std::to_string(tag);
    if (const Label label = queue.messages.front()->label) others += " (" + label.text() + ")";
  }
  return {Fault::kTimeout, peer + " has sent nothing with this tag" + others,
          "Check that it gets to its send, or pass a longer timeout"};
}

void Receiver::list_pending(std::vector<Record>& pending) const {
  const bool is_full = is_backlog_full();
  for (const auto& [receive, message] : matched_) Recorder::list(*receive, false, pending);
  for (const auto& [tag, queue] : tags_) {
    for (const Line* line : {&queue.receives, &queue.shared_receives}) {
      for (const auto& receive : *line) Recorder::list(*receive, is_full, pending);
    }
  }
}

void Receiver::list_unasked(std::vector<Record>& pending) const {
  for (const auto& [tag, queue] : tags_) {
    if (tag < 0) continue;
    for (const MessagePtr& message : queue.messages) {
      Record& record = pending.emplace_back();
      record.tag = tag;
      record.label = message->label;
      record.direction = Direction::kReceive;
      record.state = RecordState::kUnasked;
      record.route = message->route();
      record.message = message->number;
      record.started = message->arrived_at;
      record.backlog_full = message->is(State::kThrottled);
      record.has_tensor = true;
      record.tensor = message->descriptor;
    }
  }
}

}  // namespace shm_tensor
