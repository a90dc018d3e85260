// Sending and receiving GPU tensors.

#include "device/device_link.h"

#include "device/records.h"

namespace shm_tensor {

std::shared_ptr<DeviceLink> DeviceLink::open(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu,
                                             const std::string& why_no_ipc) {
  std::shared_ptr<DeviceLink> link(new DeviceLink(std::move(channel), std::move(gpu), why_no_ipc));
  link->channel_->set_control_handler([link] { link->handle_control(); });
  return link;
}

DeviceLink::DeviceLink(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu,
                       const std::string& why_no_ipc)
    : channel_(std::move(channel)),
      lifeline_(channel_->lifeline()),
      gpu_(std::move(gpu)),
      forbids_ipc_(why_no_ipc) {
  if (!why_no_ipc.empty()) give_up_ipc(why_no_ipc);
}

// Ends the loans whose tickets have come back, or could not be sent.
void DeviceLink::collect_returns() {
  while (const auto ticket = poll_record<Ticket>(*channel_, kDeviceReturnTag)) {
    own_->on_returned(ticket->slot);
  }
  const auto settled = [this](const auto& unsent) {
    const auto& [send, ticket] = unsent;
    if (!send->done) return false;
    if (send->error) own_->withdraw(ticket.slot);
    return true;
  };
  unsent_tickets_.erase(std::remove_if(unsent_tickets_.begin(), unsent_tickets_.end(), settled),
                        unsent_tickets_.end());
}

cuda::Staging& DeviceLink::staging() {
  if (closed_) throw closed_error();
  if (!staging_) staging_ = memory_.make<cuda::Staging>(gpu_, channel_->outbox_and_inbox());
  return *staging_;
}

// Queues the download of a tensor to the host, and makes `send` carry those bytes.
//
// The whole copy is queued now. Queued later, it could sit behind the caller's next collective,
// which waits for the peer, which waits for this tensor.
void DeviceLink::stage(Send& send, cuda::Pointer data, const cuda::Event& produced) {
  send.descriptor.placement = Placement::kDeviceStaged;
  send.may_hand_over = true;
  const std::size_t size = send.descriptor.tensor_bytes();
  if (size > 0) staging().download(send, channel_->allocate(size), data, produced);
}

// Puts a tensor into the device pool, and makes `send` carry its ticket. Returns the loan's
// number, or 0 if the pool is full.
std::uint64_t DeviceLink::lend(const std::shared_ptr<Send>& send, cuda::Pointer data,
                               cuda::Stream stream) {
  collect_returns();
  const auto loan = own_->lend(data, send->descriptor.tensor_bytes(), send->may_hand_over,
                               channel_->verifies(), stream);
  if (!loan) return 0;
  const auto kept =
      std::make_shared<std::pair<Ticket, std::shared_ptr<void>>>(loan->ticket, send->keepalive);
  send->descriptor.placement = Placement::kDeviceTicket;
  send->data = reinterpret_cast<const std::byte*>(&kept->first);
  send->keepalive = kept;
  unsent_tickets_.emplace_back(send, loan->ticket);
  if (loan->copied) channel_->count(&Stats::copies);
  return loan->number;
}

DeviceLink::Prepared DeviceLink::prepare(const std::shared_ptr<Send>& send, cuda::Pointer data,
                                         cuda::Stream stream, bool is_blocking) {
  const std::size_t size = send->descriptor.tensor_bytes();
  if (const auto ending = channel_->ending()) throw channel_->explain(kSending, *send, *ending);
  // If the host has run ahead of the GPUs, a short wait for room costs less than staging.
  constexpr double kSecondsForRoom = 0.005;
  Prepared prepared;
  poll_until(Deadline(is_blocking ? kSecondsForRoom : 0), [&] {
    const std::lock_guard lock(mutex_);
    if (staging_) staging_->release_finished();
    offer_pool();
    read_answer();
    if (ipc_ != Ipc::kWorking || is_ending() || size == 0) return true;
    prepared.loan = lend(send, data, stream);
    prepared.found_pool_full = prepared.loan == 0;
    return prepared.loan != 0 || size > channel_->pool_bytes() || !own_->has_pending_frees();
  });
  if (prepared.loan != 0) return prepared;
  if (prepared.found_pool_full) channel_->count(&Stats::pool_misses);
  const std::lock_guard lock(mutex_);
  const cuda::Event produced(gpu_, false);
  produced.record(stream);
  stage(*send, data, produced);
  if (size > 0) channel_->count(&Stats::copies);
  return prepared;
}

void DeviceLink::await_room(const Send& send, std::uint64_t loan, const Deadline& deadline) {
  const bool in_time = poll_until(deadline, [&] {
    const std::lock_guard lock(mutex_);
    if (is_ending()) return true;
    collect_returns();
    return own_->has_room_or_freed(send.descriptor.tensor_bytes(), loan);
  });
  if (in_time) return;
  throw channel_->explain(
      kSending, send,
      timeout_error(deadline, {Fault::kTimeout, "the peer takes no tensors out of the GPU's pool",
                               "Check that it gets to its receive"}));
}

void DeviceLink::upload(Delivery& delivery, const Arrival& arrival, cuda::Pointer to,
                        cuda::Stream stream) {
  // Start again if the sender withdrew the message and another took its place.
  if (delivery.payload != arrival.payload || delivery.to != to) delivery = {arrival.payload, to};
  if (arrival.length == delivery.queued) return;
  const std::lock_guard lock(mutex_);
  staging().release_finished();
  staging().upload(to + delivery.queued, buffer_at(arrival.payload, delivery.queued),
                   arrival.length - delivery.queued, stream);
  delivery.queued = arrival.length;
}

void DeviceLink::deliver(const Receive& receive, Delivery& delivery, cuda::Pointer to,
                         cuda::Stream stream, const Deadline& deadline) {
  if (delivery.is_queued) return;
  {
    const std::lock_guard lock(mutex_);
    if (staging_) staging_->release_finished();
    answer_offer();
    if (closed_) throw channel_->explain(kReceiving, receive, closed_error());
  }
  if (receive.descriptor.placement != Placement::kDeviceTicket) {
    upload(delivery, receive.arrival, to, stream);
  } else {
    const auto ticket = decode<Ticket>(receive.arrival.payload.get(), receive.arrival.length);
    if (!copy_from_peer(receive, ticket, delivery, to, stream, deadline)) {
      const auto resent = std::make_shared<Receive>();
      resent->tag = device_resend_tag(ticket.slot);
      run_to_end(*channel_, resent, deadline);
      if (resent->arrival.length != receive.descriptor.tensor_bytes()) {
        throw_malformed("the peer resent a GPU tensor with another size");
      }
      upload(delivery, resent->arrival, to, stream);
    }
  }
  delivery.is_queued = true;
  channel_->count(&Stats::copies);
}

// Queues the copy out of the peer's pool, and returns the ticket to the peer. With `verify` it
// first waits for the copy, and compares the checksums.
//
// Returns false if the peer is closing, and so resends the tensor through the host.
bool DeviceLink::copy_from_peer(const Receive& receive, const Ticket& ticket, Delivery& delivery,
                                cuda::Pointer to, cuda::Stream stream, const Deadline& deadline) {
  const auto fail = [&](const Error& cause) {
    return channel_->explain(kReceiving, receive, cause);
  };
  const auto may_use_ticket = [&] {
    if (is_leaving_) throw fail(closed_error());
    if (peer_is_leaving_) return false;
    // A dead peer's GPU may never have written the block.
    if (const auto ending = channel_->ending()) throw fail(*ending);
    return true;
  };
  const bool verify = channel_->verifies();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<cuda::PeerPool> pool = peers_;
  if (!delivery.awaits_checksum) {
    if (!may_use_ticket()) return false;
    if (!pool) throw_malformed("the peer sent a ticket for a pool that is not open");
    pool->copy_out(ticket, to, receive.descriptor.tensor_bytes(), verify, stream);
    delivery.awaits_checksum = verify;
  }
  if (verify) {
    lock.unlock();
    if (pool && !pool->await_copy(ticket, deadline)) throw gpu_timeout(receive, deadline);
    lock.lock();
    if (!may_use_ticket()) return false;
  }
  const bool intact = !verify || pool->checksums_agree(ticket);
  send_record(*channel_, kDeviceReturnTag, ticket);
  if (!intact) throw fail(checksum_error());
  return true;
}

bool DeviceLink::is_written(std::uint64_t slot) {
  const std::lock_guard lock(mutex_);
  try {
    return !peers_ || is_ending() || peers_->is_written(slot) || channel_->ending();
  } catch (const Error&) {
    return true;  // deliver() will report the error.
  }
}

void DeviceLink::await(const Receive& receive, cuda::Stream stream,
                       const Deadline& deadline) const {
  const cuda::Event done(gpu_, false);
  done.record(stream);
  if (!done.await(deadline)) throw gpu_timeout(receive, deadline);
}

Error DeviceLink::gpu_timeout(const Receive& receive, const Deadline& deadline) const {
  return channel_->explain(
      kReceiving, receive,
      {Fault::kTimeout, "timed out after " + deadline.text() + " waiting for a GPU",
       "Look for a stuck kernel or collective"});
}

Buffer DeviceLink::allocate(std::size_t size, cuda::Stream stream) {
  const std::lock_guard lock(mutex_);
  offer_pool();
  read_answer();
  if (ipc_ == Ipc::kFailed || is_ending() || size == 0 || channel_->ending()) return nullptr;
  collect_returns();
  return own_->hold(size, stream);
}

}  // namespace shm_tensor
