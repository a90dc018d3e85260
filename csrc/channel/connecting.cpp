// A channel's life before it has a transport.

#include "channel/call.h"
#include "channel/wait_loop.h"

namespace shm_tensor {

Channel::Channel(ChannelOptions options)
    : shared_(std::move(options)), sender_(shared_), receiver_(shared_, [this](Extent block) {
        return lease(shared_.transport->inbox(), block, true);
      }) {}

void Channel::attach(std::unique_ptr<Transport> transport, bool verify) {
  const Call call(*this);
  if (ending_) throw Error(*ending_);
  try {
    progress_thread_ = std::thread([self = shared_from_this()] { self->run_progress_thread(); });
  } catch (const std::system_error& error) {
    throw_errno("start a thread (see `ulimit -u`)", error.code().value());
  }
  pool_bytes_ = transport->outbox().pool_bytes;
  spins_ = transport->worth_spinning();
  shares_memory_ = transport->shares_memory();
  reader_ = FrameReader(transport->inbox().pool_bytes);
  frames_read_ = transport->delivered();  // The peer sent as many probes as we did.
  std::exchange(changed_, transport->callers_wakeup())->wake_all();
  shared_.attach(std::move(transport));
  shared_.verify = verify;
  sender_.attach();
  peer_state_ = PeerState::kConnected;
  has_connected_ = true;
}

void Channel::fail(const Error& cause) {
  const Call call(*this);
  if (ending_) return;
  if (cause.fault() == Fault::kPeerLost) peer_state_ = PeerState::kDied;
  end(cause);
  changed_->wake_all();
  if (observer_) std::exchange(observer_, nullptr)->on_close(take_snapshot());
}

// The wait is a receive that no message matches, so it is recorded and ended as any other is.
void Channel::wait_connected(const Deadline& deadline, const std::atomic<bool>* or_until) {
  Call call(*this);
  const auto is_over = [&] { return has_connected_ || (or_until != nullptr && *or_until); };
  if (has_connected_) return;
  const auto wait = std::make_shared<Receive>();
  wait->tag = kConnectTag;
  receiver_.start(wait);
  const Finally leave{[&] {
    if (!wait->done) receiver_.cancel(wait, !is_over());
    delegate_progress();
  }};
  const Counted waiting(wait->waiters);
  if (!wait_until(call, deadline, wait.get(), [&] { return wait->done || is_over(); }, [] {})) {
    wait->time_out(false, explain(kReceiving, *wait, timeout_error(deadline, options().absence)));
  }
  if (!has_connected_ && wait->error) throw Error(*wait->error);
}

void Channel::wake_callers() {
  const Call call(*this);
  changed_->wake_all();
}

}  // namespace shm_tensor
