#include "channel/recorder.h"

#include <algorithm>

namespace shm_tensor {
namespace {

// A caller that has not polled for this long no longer counts as polling.
constexpr auto kPollMemory = std::chrono::seconds(1);
// A longer pause between two polls counts as other work, not as waiting.
constexpr auto kPollPause = std::chrono::milliseconds(20);
constexpr std::size_t kMaxPolledTags = 4096;

struct PollRun {
  Clock::time_point first;
  Clock::time_point last;
};
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): two zeros cannot throw.
thread_local PollRun poll_run;

void describe_into(Record& record, const Operation& operation) {
  const Descriptor* const tensor = operation.known_tensor();
  record.has_tensor = tensor != nullptr;
  if (tensor != nullptr) record.tensor = *tensor;
  record.error = operation.timeout_text;
}

void mark_timeout(Record& record, const Operation& operation) {
  record.state = RecordState::kTimeout;
  record.finished = operation.timed_out_at;
}

}  // namespace

Record* Recorder::overwrite(const RecordHeader& header) {
  if (!header.is_recorded() || length_ == 0) return nullptr;
  if (header.direction == Direction::kReceive && !polls_.empty()) polls_.erase(header.tag);
  if (next_ == length_) next_ = 0;
  if (next_ == ring_.size()) ring_.emplace_back();
  Record& record = ring_[next_++];
  static_cast<RecordHeader&>(record) = header;
  return &record;
}

void Recorder::add(const Operation& operation, RecordState state) {
  Record* const record = overwrite(operation);
  if (record == nullptr) return;
  record->state = state;
  record->finished = Clock::now();
  describe_into(*record, operation);
  if (!operation.error) return;
  // After a timeout, record the timeout: a later error is only its consequence.
  if (!operation.timeout_text.empty()) return mark_timeout(*record, operation);
  record->error = operation.error->what();
}

void Recorder::add(const RecordHeader& header, const EagerTensor& tensor,
                   Clock::time_point finished) {
  Record* const record = overwrite(header);
  if (record == nullptr) return;
  record->state = RecordState::kDone;
  record->finished = finished;
  record->has_tensor = true;
  record->tensor.dtype = tensor.dtype;
  record->tensor.item_bytes = tensor.item_bytes;
  record->tensor.shape.assign(tensor.dims, tensor.dims + tensor.dim_count);
  record->error.clear();
}

std::vector<Record> Recorder::history() const {
  std::vector<Record> records = ring_;
  std::rotate(records.begin(), records.begin() + static_cast<std::ptrdiff_t>(next_), records.end());
  return records;
}

void Recorder::note_poll(const Subject& subject, Clock::time_point now) {
  if (subject.tag < 0) return;
  if (now - poll_run.last > kPollPause) poll_run.first = now;
  poll_run.last = now;
  if (polls_.size() > kMaxPolledTags) polls_.clear();
  Poll& poll = polls_[subject.tag];
  poll = {subject.label, now - poll.last > kPollMemory ? now : poll.first, now};
}

Clock::time_point Recorder::end_polling(Clock::time_point now) {
  const PollRun run = std::exchange(poll_run, {});
  return now - run.last > kPollPause ? Clock::time_point() : run.first;
}

void Recorder::list_polls(std::vector<Record>& pending) const {
  const Clock::time_point now = Clock::now();
  for (const auto& [tag, poll] : polls_) {
    if (now - poll.last > kPollMemory) continue;
    Record& record = pending.emplace_back();
    record.tag = tag;
    record.label = poll.label;
    record.direction = Direction::kReceive;
    record.state = RecordState::kPolling;
    record.started = record.wait_began = poll.first;
  }
}

void Recorder::list(const Operation& operation, bool backlog_full, std::vector<Record>& pending) {
  if (!operation.is_recorded()) return;
  Record& record = pending.emplace_back();
  static_cast<RecordHeader&>(record) = operation;
  record.backlog_full = backlog_full;
  describe_into(record, operation);
  if (operation.waiters > 0) {
    record.state = RecordState::kWaiting;
  } else if (!operation.timeout_text.empty()) {
    mark_timeout(record, operation);
  } else if (Clock::now() - operation.last_polled <= kPollMemory) {
    record.state = RecordState::kPolling;
    if (record.wait_began == Clock::time_point()) record.wait_began = record.started;
  }
}

}  // namespace shm_tensor
