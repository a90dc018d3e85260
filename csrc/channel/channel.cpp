// The channel's public calls.

#include "channel/channel.h"

#include "channel/call.h"
#include "channel/wait_loop.h"

namespace shm_tensor {

void Channel::start(const std::shared_ptr<Send>& send) {
  send->descriptor.payload_bytes();  // Throws past the limits.
  Call call(*this);
  if (shared_.is_closing) throw explain(kSending, *send, closed_error());
  sender_.start(send);
  if (!shared_.transport) return;
  // Copy on this thread, which is faster than waking another. Stop after one pool's worth, beyond
  // which the peer sets the pace.
  const std::size_t max_steps = pool_bytes_ / shared_.transport->chunk_bytes() + 1;
  for (std::size_t steps = 0; steps < max_steps && !send->done && step(); ++steps) {
    mutex_.let_others_in(call.lock);
  }
  delegate_progress();
}

void Channel::start(const std::shared_ptr<Receive>& receive) {
  const Call call(*this);
  if (shared_.is_closing) throw explain(kReceiving, *receive, closed_error());
  receiver_.start(receive);
  delegate_progress();
}

bool Channel::test(Operation& operation) {
  const Call call(*this);
  if (!operation.done && operation.direction == Direction::kReceive)
    receiver_.resume(operation.tag);
  if (!operation.done) delegate_progress();
  if (operation.done) return true;
  operation.last_polled = Clock::now();
  // A receive from any source is waited for on its Claim, so only these polls show the wait.
  if (operation.any_source) operation.note_wait(operation.started);
  return false;
}

bool Channel::has_message(std::int64_t tag) {
  const Call call(*this);
  return receiver_.has_message(tag);
}

std::shared_ptr<Receive> Channel::try_receive(const Subject& subject, const Deadline& deadline,
                                              bool host_only) {
  Call call(*this);
  if (shared_.is_closing) throw explain(kReceiving, subject, closed_error());
  receiver_.resume(subject.tag);
  if (!receiver_.has_message(subject.tag)) delegate_progress();
  if (!receiver_.has_message(subject.tag)) {
    shared_.recorder.note_poll(subject, deadline.start());
    return nullptr;
  }
  auto receive = std::make_shared<Receive>();
  static_cast<Subject&>(*receive) = subject;
  if (subject.tag >= 0)
    receive->started = receive->wait_began = Recorder::end_polling(deadline.start());
  receive->host_only = host_only;
  run(call, receive, deadline, nullptr);
  return receive;
}

// Throws an operation's error, if it has one. A caller who hears of the channel's end knows that
// its sends have failed too.
void Channel::throw_error(const Operation& operation) {
  if (!operation.error) return;
  if (ending_ && ending_->fault() == operation.error->fault() && operation.is_recorded())
    shared_.lost_send.reset();
  throw Error(*operation.error);
}

// Waits for a started operation, and throws its error or a timeout that says why it is stalled.
void Channel::await(Call& call, Send& send, const Deadline& deadline) {
  const Counted waiting(send.waiters);
  send.timeout_text.clear();
  if (!wait_until(call, deadline, &send, [&] { return send.done.load(); }, [] {})) {
    send.time_out(sender_.is_peer_backlog_full(),
                  explain(kSending, send, timeout_error(deadline, sender_.why_stalled())));
  }
  throw_error(send);
}

void Channel::await(Call& call, Receive& receive, const Deadline& deadline,
                    const OnArrival& on_arrival) {
  const auto report = [&] {
    if (!on_arrival || !receive.arrival.payload ||
        receive.descriptor.placement != Placement::kDeviceStaged) {
      return;
    }
    const Descriptor descriptor = receive.descriptor;
    Arrival arrival = receive.arrival;
    // Moved, so that it is destroyed before the mutex is taken again.
    call.unlocked([&] { on_arrival(descriptor, Arrival(std::move(arrival))); });
  };
  const Counted waiting(receive.waiters);
  receive.timeout_text.clear();
  if (!wait_until(call, deadline, &receive, [&] { return receive.done.load(); }, report)) {
    receive.time_out(
        receiver_.is_backlog_full(),
        explain(kReceiving, receive, timeout_error(deadline, receiver_.why_stalled(receive))));
  }
  throw_error(receive);
}

void Channel::wait(const std::shared_ptr<Send>& send, const Deadline& deadline) {
  Call call(*this);
  const Finally leave{[&] { delegate_progress(); }};
  await(call, *send, deadline);
}

void Channel::wait(const std::shared_ptr<Receive>& receive, const Deadline& deadline,
                   const OnArrival& on_arrival) {
  Call call(*this);
  const Finally leave{[&] { delegate_progress(); }};
  if (!receive->done) receiver_.resume(receive->tag);
  await(call, *receive, deadline, on_arrival);
}

std::exception_ptr Channel::run(const std::shared_ptr<Send>& send, const Deadline& deadline) {
  send->descriptor.payload_bytes();  // Throws past the limits.
  Call call(*this);
  if (shared_.is_closing) throw explain(kSending, *send, closed_error());
  const Finally leave{[&] { delegate_progress(); }};
  sender_.start(send);
  try {
    await(call, *send, deadline);
  } catch (const Error&) {
    if (sender_.cancel(send) || !settle(call, send)) throw;
  } catch (...) {
    // A send whose last frame is posted goes on. Throwing would make the caller send it twice.
    if (sender_.cancel(send) || send->error) throw;
    return std::current_exception();
  }
  return nullptr;
}

bool Channel::settle(const std::shared_ptr<Send>& send) {
  Call call(*this);
  const Finally leave{[&] { delegate_progress(); }};
  return settle(call, send);
}

bool Channel::settle(Call& call, const std::shared_ptr<Send>& send) {
  if (sender_.is_queued(*send)) return false;
  const auto is_done = [&] { return send->done.load(); };
  if (!wait_until(call, Deadline(1), send.get(), is_done, [] {})) {
    break_off({Fault::kOther, "the channel was closed when a send timed out", "Connect again"});
    shared_.lost_send.reset();
    changed_->wake_all();
    throw Error(Fault::kTimeout, send->timeout_text,
                "A part of the tensor had left, so it may still arrive, and the channel is closed");
  }
  throw_error(*send);
  return true;
}

std::exception_ptr Channel::run(const std::shared_ptr<Receive>& receive, const Deadline& deadline,
                                const OnArrival& on_arrival) {
  Call call(*this);
  if (shared_.is_closing) throw explain(kReceiving, *receive, closed_error());
  return run(call, receive, deadline, on_arrival);
}

std::exception_ptr Channel::run(Call& call, const std::shared_ptr<Receive>& receive,
                                const Deadline& deadline, const OnArrival& on_arrival) {
  const Finally leave{[&] {
    if (!receive->done) receiver_.cancel(receive);
    delegate_progress();
  }};
  receiver_.start(receive);
  receiver_.ask_for_pieces(*receive);
  try {
    await(call, *receive, deadline, on_arrival);
  } catch (...) {
    if (!receive->done || receive->error) throw;
    return std::current_exception();
  }
  return nullptr;
}

bool Channel::withdraw(const std::shared_ptr<Send>& send) {
  const Call call(*this);
  const bool withdrawn = !sender_.has_successor(*send) && sender_.cancel(send);
  delegate_progress();
  return withdrawn;
}

bool Channel::withdraw(const std::shared_ptr<Receive>& receive) {
  const Call call(*this);
  if (receive->done) return false;
  if (!receive->any_source) receiver_.hold(receive->tag);
  receiver_.cancel(receive);
  delegate_progress();
  return true;
}

void Channel::give_back(Receive& receive) {
  const Call call(*this);
  receiver_.give_back(receive);
  delegate_progress();
}

bool Channel::is_sending() {
  const Call call(*this);
  return sender_.busy();
}

void Channel::drop_finished() { const Call call(*this); }

void Channel::lift_backlog_limit() {
  const Call call(*this);
  receiver_.lift_backlog_limit();
  delegate_progress();
}

Buffer Channel::allocate(std::size_t size) {
  const Call call(*this);
  if (shared_.is_closing) throw closed_error();
  if (!shared_.transport) return nullptr;
  delegate_progress();  // Reads the releases that have come.
  const auto offset = sender_.hold_block(size);
  return offset ? lease(shared_.transport->outbox(), {*offset, size}, false) : nullptr;
}

void Channel::set_control_handler(std::function<void()> handler) {
  const Call call(*this);
  if (stopping_) return;
  control_handler_ = std::move(handler);
  shared_.control_is_due = true;
  if (shared_.transport) shared_.transport->wake();
}

std::optional<Error> Channel::ending() {
  const Call call(*this);
  return ending_;
}

bool Channel::peer_died() {
  const Call call(*this);
  return peer_state_ == PeerState::kDied;
}

std::shared_ptr<Socket> Channel::lifeline() {
  const Call call(*this);
  return shared_.transport ? shared_.transport->lifeline() : nullptr;
}

Stats Channel::stats() {
  const Call call(*this);
  return shared_.stats;
}

void Channel::count(std::uint64_t Stats::* counter) {
  const Call call(*this);
  ++(shared_.stats.*counter);
}

std::pair<Pool, Pool> Channel::outbox_and_inbox() {
  const Call call(*this);
  if (stopping_) throw closed_error();
  // Reserve the whole pool, because the caller pins it, which touches every page.
  shared_.transport->outbox().reserve({0, pool_bytes_});
  return {shared_.transport->outbox(), shared_.transport->inbox()};
}

}  // namespace shm_tensor
