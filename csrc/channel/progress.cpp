// What moves a channel forward, on a caller's thread or on its own.

#include "channel/call.h"
#include "os/thread.h"

namespace shm_tensor {

std::shared_ptr<Channel> Channel::open(std::unique_ptr<Transport> transport,
                                       const ChannelOptions& options) {
  std::shared_ptr<Channel> channel(new Channel(std::move(transport), options));
  const Lock lock = channel->mutex_.acquire();
  try {
    channel->progress_thread_ = std::thread([channel] { channel->run_progress_thread(); });
  } catch (const std::system_error& error) {
    throw_errno("start a thread (see `ulimit -u`)", error.code().value());
  }
  return channel;
}

Channel::Channel(std::unique_ptr<Transport> transport, const ChannelOptions& options)
    : link_(std::move(transport), options),
      changed_(link_.transport->callers_wakeup()),
      pool_bytes_(link_.transport->outbox().pool_bytes),
      spins_(link_.transport->worth_spinning()),
      shares_memory_(link_.transport->shares_memory()),
      reader_(link_.transport->inbox().pool_bytes),
      sender_(link_),
      receiver_(link_,
                [this](Extent block) { return lease(link_.transport->inbox(), block, true); }),
      frames_read_(link_.transport->delivered()) {}  // The peer sent as many probes as we did.

// Does what can be done without waiting: reads frames, and moves about one chunk each way. Returns
// whether anything changed. A failure ends the channel, and is not thrown.
bool Channel::step() {
  if (stopping_) return false;
  bool progressed = false;
  try {
    if (!ending_) {
      progressed = read_frames();
      progressed |= link_.flush();
      progressed |= sender_.step();
    }
    progressed |= receiver_.step();
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    if (error != nullptr && error->fault() == Fault::kIntegrity) {
      end({Fault::kIntegrity, link_.peer_name() + " broke the protocol (" + failure.what() + ")",
           "Check that both ranks run the same shm-tensor"});
    } else {
      end({Fault::kOther, std::string("the channel failed: ") + failure.what()});
    }
    link_.post(FrameKind::kClose, true, {}, frames_read_);
    progressed = true;
  }
  if (std::exchange(link_.finished_any, false) && sleepers_ > 0) changed_->wake_all();
  if (link_.needs_attention && !on_progress_thread()) link_.transport->wake();
  return progressed;
}

bool Channel::read_frames() {
  constexpr int kMaxFrames = 4096;
  // Asked first: what the peer posted before it died is then sure to be seen below.
  const std::optional<std::string> loss = link_.transport->loss();
  int count = 0;
  for (; count < kMaxFrames && !ending_; ++count) {
    if (!std::exchange(has_next_frame_, false) && !link_.transport->poll(next_frame_)) break;
    ++frames_read_;
    on_frame(next_frame_);
  }
  if (!loss || ending_ || count == kMaxFrames) return count > 0;
  peer_state_ = PeerState::kDied;
  sender_.on_delivered(link_.transport->delivered());
  end({Fault::kPeerLost, link_.peer_name() + " is gone: " + *loss,
       "Look for the cause in that rank's log"});
  if (observer_) observer_->on_peer_death();
  return true;
}

void Channel::on_frame(const Frame& frame) {
  reader_.check(frame);
  switch (frame.kind) {
    case FrameKind::kBeginBlock:
    case FrameKind::kBeginPieces:
    case FrameKind::kInline:
      return receiver_.on_begin(frame, reader_);
    case FrameKind::kData:
      return receiver_.on_data(frame, reader_);
    case FrameKind::kAbort:
      return receiver_.on_abort();
    case FrameKind::kRelease:
    case FrameKind::kCredit:
      if (!sender_.take_back(frame)) throw_malformed("a release of what was not lent");
      return;
    case FrameKind::kBacklogFull:
      return sender_.on_backlog_full(frame.count);
    case FrameKind::kWaiting:
      return sender_.on_waiting(frame.tag, frame.count);
    case FrameKind::kDump:
      if (observer_) observer_->on_dump_request(frame.count);
      return;
    case FrameKind::kClose:
      peer_state_ = PeerState::kClosed;
      sender_.on_delivered(frame.count);
      return end({Fault::kPeerLost, link_.peer_name() + " has closed the channel",
                  "Check that each send has its receive, or connect again"});
    default:
      return;
  }
}

void Channel::end(const Error& cause) {
  if (!ending_) ending_ = cause;
  sender_.end(cause);
  receiver_.end(cause);
  link_.drop_frames();
  link_.needs_attention = true;
  link_.finished_any = true;
}

Interest Channel::interest() const {
  if (ending_) return Interest::kUrgentFrames;
  if (sleepers_ > 0) return Interest::kWakeCallers;
  const bool pending = sender_.busy() || receiver_.expecting() || link_.backed_up();
  return pending ? Interest::kEverything : Interest::kUrgentFrames;
}

// Puts a caller to sleep until something may have changed. False if a signal ended the sleep.
bool Channel::sleep(Call& call, Clock::duration limit, const std::function<bool()>& done) {
  const Counted sleeping(sleepers_);
  const std::shared_ptr<Wakeup> changed = changed_;
  const std::uint32_t ticket = changed->ticket();  // First, since the peer may wake us from now on.
  hand_over();
  bool undisturbed = true;
  if (!done()) call.unlocked([&] { undisturbed = changed->sleep(ticket, limit); });
  return undisturbed;
}

// A caller that stops working makes sure that the progress thread wakes for whatever is left.
void Channel::hand_over() {
  constexpr int kMaxSteps = 4;
  if (stopping_ || drivers_ > 0) return;
  for (int steps = 0; steps < kMaxSteps; ++steps) {
    link_.transport->arm(interest());
    if (step()) continue;
    if (sender_.must_poll() && !napping_) break;
    return;
  }
  link_.transport->wake();
}

void Channel::run_progress_thread() {
  constexpr auto kNap = std::chrono::microseconds(50);
  constexpr auto kLongSleep = std::chrono::seconds(10);
  mark_background_thread();
  block_signals_and_name_thread("shm_tensor");

  Call call(*this);
  progress_thread_id_ = std::this_thread::get_id();
  Transport& transport = *link_.transport;
  Spinner spinner(Clock::now());
  while (!stopping_) {
    if (std::exchange(link_.needs_attention, false) && attendant_) {
      call.unlocked(std::function<void()>(attendant_));
      continue;
    }
    if (drivers_ == 0) {
      if (step()) {
        spinner = Spinner(Clock::now());
        mutex_.let_others_in(call.lock);
        continue;
      }
      // In the middle of a message the next chunk is only microseconds away.
      bool spun = false;
      if (spins_ && (sender_.busy() || (receiver_.mid_message() && receiver_.expecting()))) {
        const bool shares_core = transport.peer_needs_this_core();
        call.unlocked([&] { spun = spinner.pause(Clock::now(), shares_core); });
      }
      if (spun || stopping_ || link_.needs_attention) continue;
      transport.arm(interest());
      if (step()) continue;
    }
    napping_ = drivers_ == 0 && sender_.must_poll();
    const Clock::duration limit = napping_ ? Clock::duration(kNap) : kLongSleep;
    call.unlocked([&] { transport.sleep(limit); });
    napping_ = false;
  }
}

}  // namespace shm_tensor
