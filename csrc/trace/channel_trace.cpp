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

void ChannelTrace::name_connection(const std::string& id, const std::string& transport) {
  const std::lock_guard lock(mutex_);
  id_ = id;
  transport_ = transport;
}

std::shared_ptr<Channel> ChannelTrace::channel() const {
  const std::lock_guard lock(mutex_);
  return last_ ? nullptr : channel_.lock();
}

std::string ChannelTrace::to_json() const {
  constexpr const char* kPeerStates[] = {"unknown", "connected", "closed", "died"};
  const std::shared_ptr<Channel> open = channel();
  Snapshot records = open ? open->snapshot() : Snapshot();
  std::unique_lock lock(mutex_);
  if (last_) records = *last_;
  const char* const open_state = id_.empty() ? "connecting" : "open";
  const std::string head = R"({"peer":)" + std::to_string(options_.peer) + R"(,"name":)" + name_ +
                           R"(,"id":)" + (id_.empty() ? "null" : quote(id_)) + R"(,"transport":)" +
                           (id_.empty() ? "null" : quote(transport_)) + R"(,"state":)" +
                           quote(last_ ? "closed" : open_state);
  lock.unlock();
  const std::size_t omitted = shorten(records.pending);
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
