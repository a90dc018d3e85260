// Closing a DeviceLink.
//
// CUDA forbids freeing memory or an event that another process has open, so both sides close their
// imports before either frees its exports. The steps are:
// 1. Send kLeaving, and wait for its acknowledgement. No ticket is used after that.
// 2. Resend through the host the tensors that the peer has not taken out of our pool.
// 3. Wait for the queued GPU copies.
// 4. Once the channel has ended, close our imports, and hang up the lifeline.
// 5. Once the peer has hung up too, or died, free our exports.
//
// The peer's progress thread answers by itself, so the peer need not be in a call. The last two
// steps run on a thread of their own, on both ranks, however the channel ended.

#include "device/device_link.h"
#include "device/records.h"

namespace shm_tensor {

void DeviceLink::close(const Deadline& deadline) {
  if (channel_->in_forked_child()) return;
  if (const std::lock_guard lock(mutex_); std::exchange(is_leaving_, true)) return;
  const bool peer_has_stopped = stop_tickets(deadline);
  try {
    if (peer_has_stopped) resend_loans(deadline);
  } catch (const Error& error) {
    if (error.fault() == Fault::kTimeout) throw;  // Otherwise the peer is gone.
  }
  drain(deadline);
}

DeviceLink::~DeviceLink() {
  cuda::keep_until_exit(own_);
  cuda::keep_until_exit(peers_);
  cuda::keep_until_exit(staging_);
}

// The channel's control handler: answers the peer's close notice, and handles the channel's end.
void DeviceLink::handle_control() {
  const std::lock_guard lock(mutex_);
  try {
    while (const auto notice = poll_record<CloseNotice>(*channel_, kDeviceCloseTag)) {
      peer_is_leaving_ = true;
      // A receive may now wait for a resent tensor, which is queued behind unasked messages.
      channel_->lift_backlog_limit();
      answer_offer();
      send_record(*channel_, kDeviceCloseAckTag, *notice);
    }
    if (channel_->ending()) start_releasing_pools();
    if (peers_ && channel_->peer_died()) peers_->on_peer_death();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // There is no caller to tell. A broken context or channel fails the next call too.
  }
}

// Whether the peer has, or may yet open, a handle to our memory or events.
bool DeviceLink::peer_may_import() {
  if (is_releasing_) return false;
  // Read this first: a peer that has opened the pool answers before it closes.
  const auto ending = channel_->ending();
  read_answer();
  const bool has_closed = ending && ending->fault() == Fault::kPeerLost && !channel_->peer_died();
  return peers_ || (own_ && !(ipc_ == Ipc::kOffered && has_closed));
}

// Sends kLeaving. Returns whether the peer has confirmed that it neither sends nor uses any more
// tickets. Throws on a timeout only if tensors would be lost.
bool DeviceLink::stop_tickets(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  if (ipc_ == Ipc::kOffered && channel_->withdraw(offer_)) {
    ipc_ = Ipc::kUntried;
    own_.reset();
  }
  if (peer_is_leaving_) return true;
  if (channel_->ending() || !peer_may_import()) return false;
  if (ipc_ == Ipc::kWorking) collect_returns();
  const bool has_loans = own_ && !own_->loans().empty();
  send_record(*channel_, kDeviceCloseTag, CloseNotice{});
  lock.unlock();

  bool confirmed = false;
  const bool in_time = poll_until(
      has_loans ? deadline : deadline.within(std::min(5.0, deadline.seconds_left() / 2)), [&] {
        const std::lock_guard polling(mutex_);
        confirmed = poll_record<CloseNotice>(*channel_, kDeviceCloseAckTag).has_value();
        return confirmed || channel_->ending() || !peer_may_import();
      });
  if (in_time || !has_loans) return confirmed;
  throw Error(
      Fault::kTimeout,
      "rank " + std::to_string(channel_->options().rank) +
          " closed its channel with GPU tensors unreceived, and its peer did not answer in " +
          deadline.text(),
      "Check whether that is stopped");
}

// Resends through the host every tensor that is still lent. The pool ends with this process, but
// the peer may receive its tensors much later.
void DeviceLink::resend_loans(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  if (ipc_ != Ipc::kWorking || peer_is_leaving_ || is_releasing_) return;
  collect_returns();
  const std::shared_ptr<cuda::OwnPool> pool = own_;
  for (const cuda::OwnPool::Loan& loan : pool->loans()) {
    const auto send = make_byte_send(device_resend_tag(loan.ticket.slot), loan.size);
    staging().release_finished();
    stage(*send, pool->address(loan.ticket), pool->written(loan.ticket));
    lock.unlock();
    run_to_end(*channel_, send, deadline);
    lock.lock();
  }
}

bool DeviceLink::gpus_are_done() {
  // A peer that has closed has waited for its own reads.
  if (own_ && !(own_->is_written() && (channel_->ending() || own_->is_read()))) return false;
  return (!peers_ || peers_->is_read()) && (!staging_ || staging_->release_finished());
}

// Waits until no queued GPU copy uses the link's memory. Throws at the deadline.
void DeviceLink::drain(const Deadline& deadline) {
  if (channel_->peer_died()) handle_control();
  const bool is_idle = poll_until(deadline, [this] {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    return gpus_are_done();
  });
  if (is_idle) return;
  throw Error(Fault::kTimeout,
              "rank " + std::to_string(channel_->options().rank) +
                  " closed its channel while a GPU still had copies queued, after " +
                  deadline.text(),
              "Look for a stuck kernel or collective");
}

void DeviceLink::free_memory(const Deadline& deadline) {
  channel_->drop_finished();  // First, so that the staging's thread frees their pinned buffers.
  std::unique_lock lock(mutex_);
  closed_ = true;
  start_releasing_pools();
  staging_.reset();
  lock.unlock();
  poll_until(deadline, [this] { return is_released_ && !memory_.is_busy(); });
}

void DeviceLink::start_releasing_pools() {
  if (std::exchange(is_releasing_, true)) return;
  try {
    std::thread([self = shared_from_this()] { self->release_pools(); }).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): they stay until exit.
  }
}

// Takes the last two steps. What is still in use after an hour is kept until the process ends.
void DeviceLink::release_pools() {
  block_signals_and_name_thread("shm_tensor free");
  Channel::mark_background_thread();
  const Deadline deadline(3600);
  const auto await = [&](const auto& condition) {
    for (; !deadline.expired(); std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
      if (const std::lock_guard lock(mutex_); condition()) return true;
    }
    return false;
  };
  const auto close_imports = [this] {
    if (peers_ && !peers_->is_read()) return false;
    if (own_) own_->close_imports();
    if (peers_) peers_->close_imports();
    return imports_.all_are_gone();
  };
  const auto free_exports = [this] {
    if ((own_ || peers_) && !lifeline_->peer_hung_up()) return false;
    if (own_ && !own_->is_written()) return false;
    has_received_by_ipc_ = peers_ && peers_->works();
    own_.reset();
    peers_.reset();
    return true;
  };
  try {
    if (!await(close_imports)) return;
    if (lifeline_) lifeline_->hang_up();
    is_released_ = await(free_exports);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken context frees nothing.
  }
}

}  // namespace shm_tensor
