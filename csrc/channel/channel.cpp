// The calls that a channel offers.

#include "channel/channel.h"

#include "channel/call.h"

namespace shm_tensor {
namespace {

[[noreturn]] void time_out(Operation& operation, bool backlog_full, const Error& error) {
  operation.timeout_text = error.what();
  operation.timed_out_at = Clock::now();
  operation.backlog_full = backlog_full;
  throw error;
}

}  // namespace

void Channel::start(const std::shared_ptr<Send>& send) {
  send->descriptor.payload_bytes();  // Throws past the limits.
  Call call(*this);
  if (link_.is_closing) throw explain(kSending, *send, closed_error());
  sender_.start(send);
  // Copying here is faster than waking a thread to do it, but beyond one pool's worth the pace is
  // the peer's.
  const std::size_t max_steps = pool_bytes_ / link_.transport->chunk_bytes() + 1;
  for (std::size_t steps = 0; steps < max_steps && !send->done && step(); ++steps) {
    mutex_.let_others_in(call.lock);
  }
  hand_over();
}

void Channel::start(const std::shared_ptr<Receive>& receive) {
  const Call call(*this);
  if (link_.is_closing) throw explain(kReceiving, *receive, closed_error());
  receiver_.start(receive);
  hand_over();
}

bool Channel::test(Operation& operation) {
  const Call call(*this);
  if (!operation.done) hand_over();
  if (operation.done) return true;
  operation.last_polled = Clock::now();
  // Whoever waits for any source sleeps on the Claim, and looks here now and then.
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
  if (link_.is_closing) throw explain(kReceiving, subject, closed_error());
  if (!receiver_.has_message(subject.tag)) hand_over();
  if (!receiver_.has_message(subject.tag)) {
    link_.recorder.note_poll(subject, deadline.start());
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

void Channel::await(Call& call, Send& send, const Deadline& deadline) {
  const Counted waiting(send.waiters);
  send.timeout_text.clear();
  if (!drive(call, deadline, &send, [&] { return send.done.load(); }, [] {})) {
    time_out(send, sender_.is_held_up_by_backlog(),
             explain(kSending, send, timeout_error(deadline, sender_.why_stalled())));
  }
  if (send.error) throw Error(*send.error);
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
    // Moved, so that it dies before the mutex is taken again.
    call.unlocked([&] { on_arrival(descriptor, Arrival(std::move(arrival))); });
  };
  const Counted waiting(receive.waiters);
  receive.timeout_text.clear();
  if (!drive(call, deadline, &receive, [&] { return receive.done.load(); }, report)) {
    time_out(receive, receiver_.has_parked_message(),
             explain(kReceiving, receive, timeout_error(deadline, receiver_.why_stalled(receive))));
  }
  if (receive.error) throw Error(*receive.error);
}

void Channel::wait(const std::shared_ptr<Send>& send, const Deadline& deadline) {
  Call call(*this);
  const Finally leave{[&] { hand_over(); }};
  await(call, *send, deadline);
}

void Channel::wait(const std::shared_ptr<Receive>& receive, const Deadline& deadline,
                   const OnArrival& on_arrival) {
  Call call(*this);
  const Finally leave{[&] { hand_over(); }};
  await(call, *receive, deadline, on_arrival);
}

std::exception_ptr Channel::run(const std::shared_ptr<Send>& send, const Deadline& deadline) {
  send->descriptor.payload_bytes();  // Throws past the limits.
  Call call(*this);
  if (link_.is_closing) throw explain(kSending, *send, closed_error());
  const Finally leave{[&] { hand_over(); }};
  sender_.start(send);
  // Once its last frame is posted it cannot be withdrawn, and the caller's memory has been read.
  // Throwing then would invite a second send.
  const auto is_sent = [&] { return send->done ? !send->error : !sender_.cancel(send); };
  try {
    await(call, *send, deadline);
  } catch (const Error&) {
    if (!is_sent()) throw;
  } catch (...) {
    if (!is_sent()) throw;
    return std::current_exception();
  }
  return nullptr;
}

std::exception_ptr Channel::run(const std::shared_ptr<Receive>& receive, const Deadline& deadline,
                                const OnArrival& on_arrival) {
  Call call(*this);
  if (link_.is_closing) throw explain(kReceiving, *receive, closed_error());
  return run(call, receive, deadline, on_arrival);
}

std::exception_ptr Channel::run(Call& call, const std::shared_ptr<Receive>& receive,
                                const Deadline& deadline, const OnArrival& on_arrival) {
  const Finally leave{[&] {
    if (!receive->done) receiver_.cancel(receive);
    hand_over();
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
  hand_over();
  return withdrawn;
}

bool Channel::withdraw(const std::shared_ptr<Receive>& receive) {
  const Call call(*this);
  if (receive->done || receiver_.has_successor(*receive)) return false;
  receiver_.cancel(receive);
  hand_over();
  return true;
}

bool Channel::is_committed(const std::shared_ptr<Send>& send) {
  const Call call(*this);
  return send->done ? !send->error : !sender_.is_queued(send);
}

void Channel::drop_finished() { const Call call(*this); }

Buffer Channel::allocate(std::size_t size) {
  const Call call(*this);
  if (link_.is_closing) throw closed_error();
  hand_over();  // Reads the releases that have come.
  const auto offset = sender_.hold_block(size);
  return offset ? lease(link_.transport->outbox(), {*offset, size}, false) : nullptr;
}

void Channel::set_attendant(std::function<void()> attendant) {
  const Call call(*this);
  if (stopping_) return;
  attendant_ = std::move(attendant);
  link_.needs_attention = true;
  link_.transport->wake();
}

std::optional<Error> Channel::ending() {
  const Call call(*this);
  return ending_;
}

bool Channel::peer_died() {
  const Call call(*this);
  return peer_state_ == PeerState::kDied;
}

Stats Channel::stats() {
  const Call call(*this);
  return link_.stats;
}

void Channel::count(std::uint64_t Stats::* counter) {
  const Call call(*this);
  ++(link_.stats.*counter);
}

std::pair<Pool, Pool> Channel::outbox_and_inbox() {
  const Call call(*this);
  if (stopping_) throw closed_error();
  // Pinning touches every page.
  link_.transport->outbox().reserve({0, pool_bytes_});
  return {link_.transport->outbox(), link_.transport->inbox()};
}

}  // namespace shm_tensor
