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
      pool_bytes_(link_.transport->outbox().pool_bytes),
      spins_(link_.transport->worth_spinning()),
      reader_(link_.transport->inbox().pool_bytes),
      sender_(link_),
      receiver_(link_,
                [this](Extent block) { return lease(link_.transport->inbox(), block, true); }),
      frames_read_(link_.transport->delivered()) {}  // Probes went both ways alike.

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
  if (std::exchange(link_.finished_any, false) && sleepers_ > 0) changed_.wake_all();
  if (link_.needs_attention && !Call::on_progress_thread) link_.transport->wake();
  return progressed;
}

bool Channel::read_frames() {
  constexpr int kMaxFrames = 4096;
  // Asked first: what the peer posted before it died is then sure to be seen below.
  const std::optional<std::string> loss = link_.transport->loss();
  Frame frame;
  int count = 0;
  for (; count < kMaxFrames && !ending_ && link_.transport->poll(frame); ++count) {
    ++frames_read_;
    reader_.check(frame);
    switch (frame.kind) {
      case FrameKind::kBeginBlock:
      case FrameKind::kBeginPieces:
        receiver_.on_begin(frame, reader_);
        break;
      case FrameKind::kData:
        receiver_.on_data(frame, reader_);
        break;
      case FrameKind::kAbort:
        receiver_.on_abort();
        break;
      case FrameKind::kRelease:
        sender_.on_release(frame.data.offset);
        break;
      case FrameKind::kBacklogFull:
        sender_.on_backlog_full(frame.count);
        break;
      case FrameKind::kWaiting:
        sender_.on_waiting(frame.tag, frame.count);
        break;
      case FrameKind::kClose:
        sender_.on_delivered(frame.count);
        end({Fault::kPeerLost, link_.peer_name() + " has closed the channel",
             "Check that each send has its receive, or connect again"});
        break;
      default:
        break;
    }
  }
  if (!loss || ending_ || count == kMaxFrames) return count > 0;
  peer_died_ = true;
  sender_.on_delivered(link_.transport->delivered());
  end({Fault::kPeerLost, link_.peer_name() + " is gone: " + *loss,
       "Look for the cause in that rank's log"});
  return true;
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
  const bool pending =
      sleepers_ > 0 || sender_.busy() || receiver_.expecting() || link_.backed_up();
  return pending && !ending_ ? Interest::kEverything : Interest::kUrgentFrames;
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
  Call::on_progress_thread = true;
  block_signals_and_name_thread("shm_tensor");

  Call call(*this);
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
        call.unlocked([&] { spun = spinner.pause(Clock::now()); });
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
