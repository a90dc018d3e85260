// Reading a channel's records.

#include <algorithm>

#include "channel/call.h"

namespace shm_tensor {

Snapshot Channel::snapshot() {
  const Call call(*this);
  delegate_progress();  // Reads the frames that have come.
  return take_snapshot();
}

Snapshot Channel::take_snapshot() const {
  Snapshot snapshot{left_at_close_, shared_.recorder.history(), peer_state_,
                    receiver_.backlog_bytes()};
  std::vector<Record>& pending = snapshot.pending;
  sender_.list_pending(pending);
  receiver_.list_pending(pending);
  receiver_.list_unasked(pending);
  if (!shared_.is_closing) shared_.recorder.list_polls(pending);
  std::stable_sort(pending.begin(), pending.end(), [](const Record& one, const Record& other) {
    return one.started < other.started;
  });
  return snapshot;
}

void Channel::set_observer(std::shared_ptr<ChannelObserver> observer) {
  const Call call(*this);
  if (stopping_) return observer->on_close(take_snapshot());
  observer_ = std::move(observer);
  if (peer_state_ == PeerState::kDied) observer_->on_peer_death();
}

void Channel::request_dump(std::uint64_t request) {
  const Call call(*this);
  if (ending_ || shared_.is_closing || shared_.backed_up()) return;
  shared_.post(FrameKind::kDump, true, {}, request);
  delegate_progress();
}

void Channel::mark_background_thread() { Call::on_background_thread = true; }

}  // namespace shm_tensor
