#include "trace/channel_trace.h"

#include <algorithm>

#include "trace/json.h"
#include "trace/tracer.h"

namespace shm_tensor::trace {
namespace {

// Truncates a list of pending records for a file, and keeps the most informative. Returns how many
// it removed.
std::size_t shorten(std::vector<Record>& pending) {
  constexpr std::size_t kMaxPending = 1000;
  if (pending.size() <= kMaxPending) return 0;
  std::stable_partition(pending.begin(), pending.end(), [](const Record& record) {
    if (record.state == RecordState::kUnasked) return record.backlog_full;
    return record.state != RecordState::kPosted;
  });
  const std::size_t lost = pending.size() - kMaxPending;
  pending.resize(kMaxPending);
  return lost;
}

}  // namespace

std::uint64_t ChannelTrace::add_early(Record record) {
  const std::lock_guard lock(mutex_);
  record.started = Clock::now();
  if (!last_) early_.emplace(early_count_ + 1, std::move(record));
  return ++early_count_;
}

void ChannelTrace::update_early(std::uint64_t number, RecordState state, const std::string& error,
                                bool is_final) {
  const std::lock_guard lock(mutex_);
  const auto found = early_.find(number);
  if (found == early_.end()) return;
  if (is_final) return end_early(std::move(early_.extract(found).mapped()), state, error);
  Record& record = found->second;
  record.state = state;
  record.error = error;
  record.finished = state == RecordState::kTimeout ? Clock::now() : Clock::time_point();
  if (record.wait_began == Clock::time_point()) record.wait_began = Clock::now();
}

void ChannelTrace::forget_early(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  early_.erase(number);
}

void ChannelTrace::end_early(Record record, RecordState state, const std::string& error) {
  if (record.state != RecordState::kTimeout) {
    record.state = state;
    record.error = error;
    record.finished = Clock::now();
  }
  if (early_history_.size() > options_.history_length) early_history_.erase(early_history_.begin());
  early_history_.push_back(std::move(record));
}

void ChannelTrace::connect(const std::shared_ptr<Channel>& channel, const std::string& id,
                           const std::string& transport) {
  {
    const std::lock_guard lock(mutex_);
    channel_ = channel;
    id_ = id;
    transport_ = transport;
  }
  channel->set_observer(shared_from_this());
}

void ChannelTrace::give_up(RecordState state, const std::string& error) {
  const std::lock_guard lock(mutex_);
  for (auto& [number, record] : std::exchange(early_, {})) end_early(record, state, error);
  if (last_ || !id_.empty()) return;
  last_.emplace();
  if (state == RecordState::kPeerLost) last_->peer_state = PeerState::kDied;
}

std::shared_ptr<Channel> ChannelTrace::channel() const {
  const std::lock_guard lock(mutex_);
  return last_ ? nullptr : channel_.lock();
}

Snapshot ChannelTrace::snapshot() const {
  const std::shared_ptr<Channel> open = channel();
  Snapshot snapshot = open ? open->snapshot() : Snapshot();
  const std::lock_guard lock(mutex_);
  if (last_) snapshot = *last_;
  for (const auto& [number, record] : early_) snapshot.pending.push_back(record);
  // Early operations are the oldest, so they are the first to drop out of the history.
  std::vector<Record>& history = snapshot.history;
  const auto kept = static_cast<std::ptrdiff_t>(
      std::min(early_history_.size(), options_.history_length - history.size()));
  history.insert(history.begin(), early_history_.end() - kept, early_history_.end());
  return snapshot;
}

std::string ChannelTrace::to_json() const {
  constexpr const char* kPeerStates[] = {"unknown", "connected", "closed", "died"};
  Snapshot records = snapshot();
  const std::size_t omitted = shorten(records.pending);
  std::unique_lock lock(mutex_);
  const char* const open_state = id_.empty() ? "connecting" : "open";
  const std::string head = R"({"peer":)" + std::to_string(options_.peer) + R"(,"name":)" + name_ +
                           R"(,"id":)" + (id_.empty() ? "null" : quote(id_)) + R"(,"transport":)" +
                           (id_.empty() ? "null" : quote(transport_)) + R"(,"state":)" +
                           quote(last_ ? "closed" : open_state);
  lock.unlock();
  return head + R"(,"peer_state":)" + quote(kPeerStates[static_cast<int>(records.peer_state)]) +
         R"(,"backlog_bytes":)" + std::to_string(records.backlog_bytes) + R"(,"backlog_limit":)" +
         std::to_string(options_.backlog_bytes) + R"(,"pending_omitted":)" +
         std::to_string(omitted) + R"(,"pending":)" + rows(records.pending) + R"(,"history":)" +
         rows(records.history) + "}";
}

void ChannelTrace::request_dump(std::uint64_t request) const {
  if (const std::shared_ptr<Channel> open = channel()) open->request_dump(request);
}

bool ChannelTrace::is_connecting() const {
  const std::lock_guard lock(mutex_);
  return id_.empty() && !last_;
}

bool ChannelTrace::is_closed() const {
  const std::lock_guard lock(mutex_);
  return last_.has_value();
}

void ChannelTrace::on_dump_request(std::uint64_t request) { Tracer::get().pass_on(request); }

void ChannelTrace::on_peer_death() { Tracer::get().start_dump(Reason::kPeerLost); }

void ChannelTrace::on_close(Snapshot last) {
  const std::lock_guard lock(mutex_);
  last_ = std::move(last);
}

}  // namespace shm_tensor::trace
