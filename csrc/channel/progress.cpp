// The progress engine: step(), and the thread that runs it when no caller does.

#include "channel/call.h"
#include "channel/wait_loop.h"
#include "os/thread.h"

namespace shm_tensor {

// Does one round of work without waiting. Returns whether anything changed.
//
// It handles the frames that have arrived, posts those that were queued, and moves about one chunk
// in each direction. Then it wakes sleeping callers if an operation has finished. Every thread that
// makes progress calls it, with the mutex held.
//
// A failure is not thrown. It ends the channel, and so fails the pending operations.
bool Channel::step() {
  if (stopping_ || !shared_.transport) return false;
  bool progressed = false;
  try {
    if (!ending_) {
      progressed = read_frames();
      progressed |= shared_.flush();
      progressed |= sender_.step();
    }
    progressed |= receiver_.step();
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    if (error != nullptr && error->fault() == Fault::kIntegrity) {
      break_off({Fault::kIntegrity,
                 shared_.peer_name() + " broke the protocol (" + failure.what() + ")",
                 "Check that both ranks run the same shm-tensor"});
    } else {
      break_off({Fault::kOther, std::string("the channel failed: ") + failure.what()});
    }
    progressed = true;
  }
  if (std::exchange(shared_.finished_any, false) && sleeping_waiters_ > 0) changed_->wake_all();
  if (shared_.control_is_due && !on_progress_thread()) shared_.transport->wake();
  return progressed;
}

// Handles the frames that have arrived, and then the peer's death. Returns true after either.
bool Channel::read_frames() {
  constexpr int kMaxFrames = 4096;
  // Check for the loss first, so that the loop below sees every frame posted before the death.
  const std::optional<std::string> loss = shared_.transport->loss();
  int count = 0;
  for (; count < kMaxFrames && !ending_; ++count) {
    if (!std::exchange(has_next_frame_, false) && !shared_.transport->poll(next_frame_)) break;
    ++frames_read_;
    on_frame(next_frame_);
  }
  if (!loss || ending_ || count == kMaxFrames) return count > 0;
  peer_state_ = PeerState::kDied;
  sender_.on_delivered(shared_.transport->delivered());
  end({Fault::kPeerLost, shared_.peer_name() + " is gone: " + *loss,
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
      if (!sender_.reclaim(frame)) throw_malformed("a release of what was not lent");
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
      return end({Fault::kPeerLost, shared_.peer_name() + " has closed the channel",
                  "Check that each send has its receive, or connect again"});
    default:
      return;
  }
}

// Notes that nothing more can be exchanged with the peer, and fails the operations that needed it.
void Channel::end(const Error& cause) {
  if (!ending_) ending_ = cause;
  sender_.end(cause);
  receiver_.end(cause);
  shared_.drop_frames();
  shared_.control_is_due = true;
  shared_.finished_any = true;
}

// Ends the channel for a fault on this side, and tells the peer.
void Channel::break_off(const Error& cause) {
  end(cause);
  shared_.post(FrameKind::kClose, true, {}, frames_read_);
}

// Returns which frames should cause a wake-up. An idle channel needs only the urgent ones.
Interest Channel::interest() const {
  if (ending_) return Interest::kUrgentFrames;
  if (sleeping_waiters_ > 0) return Interest::kWakeCallers;
  const bool pending = sender_.busy() || receiver_.expecting() || shared_.backed_up();
  return pending ? Interest::kEverything : Interest::kUrgentFrames;
}

// Puts a caller to sleep until something may have changed. Returns false if a signal woke it.
bool Channel::sleep(Call& call, Clock::duration limit, const std::function<bool()>& done) {
  const Counted sleeping(sleeping_waiters_);
  const std::shared_ptr<Wakeup> changed = changed_;
  const std::uint32_t epoch = changed->epoch();  // Read first: the peer may wake us from now on.
  delegate_progress();
  bool undisturbed = true;
  if (!done()) call.unlocked([&] { undisturbed = changed->sleep(epoch, limit); });
  return undisturbed;
}

// Leaves the remaining work to the progress thread. A caller does this whenever it stops working.
//
// It arms the transport and then steps, since a frame that came before the arming wakes nobody. If
// a few steps do not exhaust the work, or a GPU must be polled, it wakes the thread at once.
void Channel::delegate_progress() {
  constexpr int kMaxSteps = 4;
  if (stopping_ || !shared_.transport || active_waiters_ > 0) return;
  for (int steps = 0; steps < kMaxSteps; ++steps) {
    shared_.transport->arm(interest());
    if (step()) continue;
    if (sender_.must_poll() && !napping_) break;
    return;
  }
  shared_.transport->wake();
}

// The progress thread's loop. It runs the control handler when that is due, steps while no caller
// is active, and otherwise sleeps on the transport. While a send waits for a GPU, it polls.
void Channel::run_progress_thread() {
  constexpr auto kNap = std::chrono::microseconds(50);
  constexpr auto kLongSleep = std::chrono::seconds(10);
  mark_background_thread();
  block_signals_and_name_thread("shm_tensor");

  Call call(*this);
  progress_thread_id_ = std::this_thread::get_id();
  Transport& transport = *shared_.transport;
  Spinner spinner(Clock::now());
  while (!stopping_) {
    if (std::exchange(shared_.control_is_due, false) && control_handler_) {
      call.unlocked(std::function<void()>(control_handler_));
      continue;
    }
    if (active_waiters_ == 0) {
      if (step()) {
        spinner = Spinner(Clock::now());
        mutex_.let_others_in(call.lock);
        continue;
      }
      // Spin in the middle of a message: the next chunk is only microseconds away.
      bool spun = false;
      if (spins_ && (sender_.busy() || (receiver_.mid_message() && receiver_.expecting()))) {
        const bool shares_core = transport.peer_needs_this_core();
        call.unlocked([&] { spun = spinner.pause(Clock::now(), shares_core); });
      }
      if (spun || stopping_ || shared_.control_is_due) continue;
      transport.arm(interest());
      if (step()) continue;
    }
    napping_ = active_waiters_ == 0 && sender_.must_poll();
    const Clock::duration limit = napping_ ? Clock::duration(kNap) : kLongSleep;
    call.unlocked([&] { transport.sleep(limit); });
    napping_ = false;
  }
}

}  // namespace shm_tensor
