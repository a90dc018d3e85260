#include "device/device_link.h"

namespace shm_tensor {
namespace {

constexpr double kControlSeconds = 10;

// Reads a GPU tensor chunk by chunk, once the work before its send has finished.
class DeviceSource final : public Source {
 public:
  DeviceSource(cuda::GpuPtr gpu, std::weak_ptr<const cuda::Staging> staging, cuda::Pointer data,
               std::shared_ptr<const cuda::Event> ready)
      : gpu_(std::move(gpu)), staging_(std::move(staging)), data_(data), ready_(std::move(ready)) {}

  bool ready() override { return ready_->reached(); }
  void read(std::byte* to, std::size_t offset, std::size_t length) override {
    const auto staging = staging_.lock();
    if (length > 0) gpu_->read(staging ? staging->pinned(to) : to, data_ + offset, length);
  }

 private:
  cuda::GpuPtr gpu_;
  std::weak_ptr<const cuda::Staging> staging_;
  cuda::Pointer data_;
  std::shared_ptr<const cuda::Event> ready_;
};

std::shared_ptr<Send> make_byte_send(std::int64_t tag, std::size_t size) {
  auto send = std::make_shared<Send>();
  send->tag = tag;
  send->descriptor.shape = {static_cast<std::int64_t>(size)};
  return send;
}

std::shared_ptr<Receive> make_receive(std::int64_t tag) {
  auto receive = std::make_shared<Receive>();
  receive->tag = tag;
  return receive;
}

// A ticket's bytes must outlive its send's keepalive, to tell which slot to withdraw.
struct TicketSource final : Source {
  explicit TicketSource(const Ticket& value) : ticket(value) {}
  bool ready() override { return true; }
  void read(std::byte* to, std::size_t, std::size_t) override {
    std::memcpy(to, &ticket, sizeof ticket);
  }
  Ticket ticket;
};

// These are steps of a longer call, which a late interrupt still ends.
template <typename Kind>
void run_to_end(Channel& channel, const std::shared_ptr<Kind>& operation,
                const Deadline& deadline) {
  if (const auto interrupt = channel.run(operation, deadline)) std::rethrow_exception(interrupt);
}

void keep_until_exit(std::shared_ptr<void> thing) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>;
  const std::lock_guard lock(mutex);
  if (thing) kept->push_back(std::move(thing));
}

}  // namespace

std::shared_ptr<DeviceLink> DeviceLink::open(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu,
                                             const std::string& why_no_ipc) {
  std::shared_ptr<DeviceLink> link(new DeviceLink(std::move(channel), std::move(gpu), why_no_ipc));
  link->channel_->set_attendant([link] { link->attend(); });
  return link;
}

DeviceLink::DeviceLink(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu,
                       const std::string& why_no_ipc)
    : channel_(std::move(channel)), gpu_(std::move(gpu)), forbids_ipc_(why_no_ipc) {
  if (!why_no_ipc.empty()) give_up_ipc(why_no_ipc);
}

template <typename Record>
void DeviceLink::tell(std::int64_t tag, const Record& record) {
  const auto send = make_byte_send(tag, sizeof record);
  const auto copy = std::make_shared<Record>(record);
  send->data = reinterpret_cast<const std::byte*>(copy.get());
  send->keepalive = copy;
  channel_->start(send);
}

template <typename Record>
std::optional<Record> DeviceLink::hear(std::int64_t tag) {
  std::shared_ptr<Receive> receive;
  try {
    receive = channel_->try_receive(tag, Deadline(kControlSeconds));
  } catch (const Error&) {
    return std::nullopt;  // The channel has ended, and the caller's own operation will say how.
  }
  if (!receive) return std::nullopt;
  return decode<Record>(receive->arrival.payload.get(), receive->arrival.length);
}

void DeviceLink::give_up_ipc(const std::string& why) {
  ipc_ = Ipc::kFailed;
  why_staged_ = why;
}

void DeviceLink::offer_pool() {
  if (ipc_ != Ipc::kUntried) return;
  try {
    own_ = std::make_shared<cuda::OwnPool>(gpu_, channel_->pool_bytes());
  } catch (const Error& error) {
    return give_up_ipc(error.what());
  }
  tell(kDeviceOfferTag, own_->offer());
  ipc_ = Ipc::kOffered;
}

void DeviceLink::read_answer() {
  if (ipc_ != Ipc::kOffered) return;
  const auto answer = hear<DeviceAnswer>(kDeviceAnswerTag);
  if (!answer) return;
  if (!answer->refusal.str().empty()) {
    own_.reset();
    return give_up_ipc("on the peer: " + answer->refusal.str());
  }
  try {
    own_->accept(*answer);
    ipc_ = Ipc::kWorking;
  } catch (const Error& error) {
    give_up_ipc(error.what());
  }
}

void DeviceLink::answer_offer() {
  if (answered_ || closed_) return;
  const auto offer = hear<DeviceOffer>(kDeviceOfferTag);
  if (!offer) return;
  answered_ = true;
  if (channel_->ending()) return;
  DeviceAnswer answer;
  std::string refusal = forbids_ipc_;
  try {
    if (refusal.empty()) peers_ = std::make_shared<cuda::PeerPool>(gpu_, *offer, answer);
  } catch (const Error& error) {
    refusal = error.what();
    if (ipc_ == Ipc::kUntried) why_staged_ = refusal;
  }
  answer.refusal = Text<512>(refusal);
  tell(kDeviceAnswerTag, answer);
}

void DeviceLink::collect_returns() {
  while (const auto ticket = hear<Ticket>(kDeviceReturnTag)) own_->take_back(ticket->slot);
  const auto settled = [this](const std::shared_ptr<Send>& send) {
    if (!send->done) return false;
    if (send->error) own_->withdraw(static_cast<TicketSource&>(*send->source).ticket.slot);
    return true;
  };
  unsent_tickets_.erase(std::remove_if(unsent_tickets_.begin(), unsent_tickets_.end(), settled),
                        unsent_tickets_.end());
}

cuda::Staging& DeviceLink::staging() {
  if (closed_) throw closed_error();
  if (!staging_) staging_ = std::make_shared<cuda::Staging>(gpu_, channel_->outbox_and_inbox());
  return *staging_;
}

void DeviceLink::stage(Send& send, cuda::Pointer data, std::shared_ptr<const cuda::Event> ready) {
  staging();
  send.descriptor.placement = Placement::kDeviceStaged;
  send.source = std::make_unique<DeviceSource>(gpu_, staging_, data, std::move(ready));
}

void DeviceLink::prepare(const std::shared_ptr<Send>& send, cuda::Pointer data,
                         cuda::Stream stream) {
  const std::size_t size = send->descriptor.tensor_bytes();
  if (const auto ending = channel_->ending()) throw channel_->explain(kSending, send->tag, *ending);
  const std::lock_guard lock(mutex_);
  if (staging_) staging_->release_uploaded(Deadline(0));
  offer_pool();
  read_answer();
  if (ipc_ == Ipc::kWorking && size > 0) {
    collect_returns();
    if (const auto loan = own_->lend(data, size, channel_->options().verify, stream)) {
      send->descriptor.placement = Placement::kDeviceTicket;
      send->source = std::make_unique<TicketSource>(loan->ticket);
      unsent_tickets_.push_back(send);
      if (loan->copied) channel_->count(&Stats::copies);
      return;
    }
    channel_->count(&Stats::pool_misses);
  }
  const auto ready = std::make_shared<cuda::Event>(gpu_, false);
  ready->record(stream);
  stage(*send, data, ready);
}

void DeviceLink::upload(Upload& upload, const Arrival& arrival, cuda::Pointer to,
                        cuda::Stream stream) {
  // The message that was coming can be withdrawn, and another take its place.
  if (upload.payload != arrival.payload || upload.to != to) upload = {arrival.payload, to, 0};
  if (arrival.length == upload.queued) return;
  const std::lock_guard lock(mutex_);
  staging().upload(to + upload.queued, buffer_at(arrival.payload, upload.queued),
                   arrival.length - upload.queued, stream);
  upload.queued = arrival.length;
}

void DeviceLink::deliver(const Receive& receive, Upload& progress, cuda::Pointer to,
                         cuda::Stream stream, const Deadline& deadline) {
  {
    const std::lock_guard lock(mutex_);
    if (staging_) staging_->release_uploaded(Deadline(0));
    answer_offer();
  }
  if (receive.descriptor.placement == Placement::kDeviceStaged) {
    upload(progress, receive.arrival, to, stream);
  } else {
    const auto ticket = decode<Ticket>(receive.arrival.payload.get(), receive.arrival.length);
    if (!copy_from_peer(receive, ticket, to, stream, deadline)) {
      const auto rescue = make_receive(device_rescue_tag(ticket.slot));
      run_to_end(*channel_, rescue, deadline);
      if (rescue->arrival.length != receive.descriptor.tensor_bytes()) {
        throw_malformed("the peer resent a GPU tensor with another size");
      }
      upload(progress, rescue->arrival, to, stream);
    }
  }
  channel_->count(&Stats::copies);
}

// False if the peer is closing, and resends the tensor through the host.
bool DeviceLink::copy_from_peer(const Receive& receive, const Ticket& ticket, cuda::Pointer to,
                                cuda::Stream stream, const Deadline& deadline) {
  const auto fail = [&](const Error& cause) {
    return channel_->explain(kReceiving, receive.tag, cause);
  };
  const bool verify = channel_->options().verify;
  std::unique_lock lock(mutex_);
  if (peer_is_leaving_) return false;
  // A dead peer's GPU may never have written the block.
  if (const auto ending = channel_->ending()) throw fail(*ending);
  const std::shared_ptr<cuda::PeerPool> pool = peers_;
  if (!pool) throw_malformed("the peer sent a ticket for a pool that is not open");
  pool->copy_out(ticket, to, receive.descriptor.tensor_bytes(), verify, stream);

  bool intact = true;
  if (verify) {
    lock.unlock();
    if (!pool->await_copy(ticket, deadline)) {
      throw fail({Fault::kTimeout, "timed out after " + deadline.text() + " waiting for a GPU",
                  "Look for a stuck kernel or collective"});
    }
    lock.lock();
    if (peer_is_leaving_) return false;
    if (const auto ending = channel_->ending()) throw fail(*ending);
    intact = pool->checksums_agree(ticket);
  }
  tell(kDeviceReturnTag, ticket);
  if (!intact) throw fail(checksum_error());
  return true;
}

Buffer DeviceLink::allocate(std::size_t size, cuda::Stream stream) {
  const std::lock_guard lock(mutex_);
  offer_pool();
  read_answer();
  if (ipc_ == Ipc::kFailed || size == 0) return nullptr;
  collect_returns();
  return own_->hold(size, stream);
}

std::string DeviceLink::route() {
  const std::lock_guard lock(mutex_);
  read_answer();
  if (ipc_ == Ipc::kWorking || (ipc_ != Ipc::kFailed && peers_)) return "ipc";
  return "staged: " + (why_staged_.empty() ? "the IPC handshake has not finished" : why_staged_);
}

void DeviceLink::attend() {
  const std::lock_guard lock(mutex_);
  try {
    if (hear<Ticket>(kDeviceFarewellTag)) {
      peer_is_leaving_ = true;
      tell(kDeviceFarewellAckTag, Ticket{});
    }
    if (!channel_->peer_died()) return;
    if (own_) own_->on_peer_death();
    if (peers_) peers_->on_peer_death();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // Nobody is here to tell. A broken context or channel fails the caller's next call too.
  }
}

// The pool ends with us, but the peer may ask for its tensors much later.
void DeviceLink::rescue_loans(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  if (ipc_ != Ipc::kWorking) return;
  give_up_ipc("the channel is closing");
  tell(kDeviceFarewellTag, Ticket{});
  lock.unlock();
  run_to_end(*channel_, make_receive(kDeviceFarewellAckTag), deadline);

  lock.lock();
  collect_returns();
  std::vector<std::shared_ptr<Send>> sends;
  for (const cuda::OwnPool::Loan& loan : own_->loans()) {
    sends.push_back(make_byte_send(device_rescue_tag(loan.ticket.slot), loan.size));
    stage(*sends.back(), own_->address(loan.ticket), {own_, &own_->written(loan.ticket)});
  }
  lock.unlock();
  for (const auto& send : sends) run_to_end(*channel_, send, deadline);
}

void DeviceLink::close(const Deadline& deadline, bool free_memory) {
  if (channel_->in_forked_child() || closing_.exchange(true)) return;
  try {
    rescue_loans(deadline);
  } catch (const Error& error) {
    if (error.fault() == Fault::kTimeout) throw;  // Any other way, there is nobody to send to.
  }
  std::unique_lock lock(mutex_);
  closed_ = true;
  give_up_ipc("the channel is closed");
  lock.unlock();

  if (channel_->peer_died()) attend();
  // A peer that has closed has waited for its own reads, and has destroyed their events.
  bool idle =
      (!own_ || own_->drain(deadline, !channel_->ending())) && (!peers_ || peers_->drain(deadline));
  lock.lock();
  idle = idle && (!staging_ || staging_->release_uploaded(deadline));
  if (!idle) {
    throw Error(Fault::kTimeout,
                "rank " + std::to_string(channel_->options().rank) +
                    " closed its channel while a GPU still had copies queued, after " +
                    deadline.text(),
                "Look for a stuck kernel or collective");
  }
  if (!free_memory) return;
  own_.reset();
  peers_.reset();
  staging_.reset();
}

DeviceLink::~DeviceLink() {
  keep_until_exit(own_);
  keep_until_exit(peers_);
  keep_until_exit(staging_);
}

}  // namespace shm_tensor
