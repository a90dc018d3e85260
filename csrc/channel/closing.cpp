// Closing a channel, and giving its memory back.

#include "channel/call.h"
#include "channel/wait_loop.h"

namespace shm_tensor {

// A pool block that a caller's tensor holds. Its destructor gives the block back.
class Channel::HeldBlock {
 public:
  HeldBlock(std::shared_ptr<Channel> channel, const Pool& pool, Extent block, bool incoming)
      : channel_(std::move(channel)),
        pool_(pool),
        block_(block),
        incoming_(incoming),
        lease_(pool.region, pool.bytes.get() + block.offset, block.length) {}
  HeldBlock(const HeldBlock&) = delete;
  HeldBlock& operator=(const HeldBlock&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): only a broken invariant throws, and must end us.
  ~HeldBlock() {
    Channel& channel = *channel_;
    if (channel.in_forked_child()) return;
    const Lock lock = channel.mutex_.acquire();
    if (channel.stopping_) {
      if (incoming_ || channel.sender_.drop_block(block_.offset)) pool_.discard(block_);
      return;
    }
    if (incoming_) {
      channel.receiver_.return_view(block_);
    } else {
      channel.sender_.drop_block(block_.offset);
    }
    if (channel.shared_.backed_up()) channel.delegate_progress();
  }

 private:
  std::shared_ptr<Channel> channel_;
  Pool pool_;
  Extent block_;
  bool incoming_;
  Lease lease_;
};

// Returns a Buffer that holds a block of the inbox (if `incoming`) or of the outbox.
Buffer Channel::lease(const Pool& pool, Extent block, bool incoming) {
  return {std::make_shared<HeldBlock>(shared_from_this(), pool, block, incoming),
          pool.bytes.get() + block.offset};
}

// Closing has four steps: refuse new operations, flush the pending sends, post kClose, and shut
// down. The last also runs after a timeout or an interrupt.
void Channel::close(const Deadline& deadline) {
  if (in_forked_child()) return;
  Call call(*this);
  if (shared_.is_closing) return;
  const Finally finish{[&] { shut_down(call); }};
  begin_closing();
  const auto flushed = [&] { return !sender_.busy(); };
  const bool in_time = wait_until(call, deadline, nullptr, flushed, [] {});
  if (!in_time) shared_.lost_send = timeout_error(deadline, sender_.why_stalled());
  if (shared_.lost_send) {
    throw shared_.lost_send->after("rank " + std::to_string(options().rank) +
                                   " closed its channel with tensors unsent: ");
  }
  if (ending_ || !shared_.transport) return;
  // Wait only briefly for kClose to be delivered. Without it the peer reports that we died, but
  // still gets every message.
  const std::uint64_t close_frame = shared_.post(FrameKind::kClose, true, {}, frames_read_);
  const Deadline briefly(std::clamp(deadline.seconds(), 0.05, 1.0));
  while (!ending_ && shared_.transport->delivered() < close_frame && !briefly.expired()) {
    if (!step()) call.unlocked([] { std::this_thread::sleep_for(std::chrono::microseconds(100)); });
  }
}

void Channel::abort() {
  if (in_forked_child()) return;
  Call call(*this);
  if (shared_.is_closing) return;
  begin_closing();
  shut_down(call);
}

// Refuses new operations, and fails the pending receives. Messages that were never received are
// recorded before they are dropped, since they may explain why a job ended.
void Channel::begin_closing() {
  step();
  shared_.is_closing = true;
  shared_.recorder.list_polls(left_at_close_);
  for (Record& poll : left_at_close_) poll.finished = Clock::now();
  receiver_.list_unasked(left_at_close_);
  receiver_.close(closed_error());
}

// Fails what is still pending, joins the progress thread, and frees the transport and its unused
// pages. Tensors that callers hold stay valid.
void Channel::shut_down(Call& call) {
  step();  // Reads the last releases.
  end(closed_error());
  stopping_ = true;
  changed_->wake_all();
  if (observer_) std::exchange(observer_, nullptr)->on_close(take_snapshot());
  if (!shared_.transport) return;
  shared_.transport->wake();
  call.unlocked([&] { progress_thread_.join(); });
  discard_unused_pages();
  shared_.discard(
      std::make_shared<std::function<void()>>(std::exchange(control_handler_, nullptr)));
  shared_.discard(std::move(shared_.transport));
  shared_.discard(
      // The futex may lie in a pool's region.
      std::exchange(changed_, std::make_shared<Wakeup>()));
}

// Frees the pool pages that no tensor holds. One held tensor keeps its whole pool mapped.
//
// In shared memory each side frees only what it owns: the sender its free blocks, and the receiver
// those lent to it. A dead sender's pool is the receiver's to free.
void Channel::discard_unused_pages() {
  const Transport& transport = *shared_.transport;
  for (const Extent& unused : sender_.unused()) transport.outbox().discard(unused);
  if (transport.owns_inbox() && transport.inbox().region) {
    Lease::discard_unleased(*transport.inbox().region);
  }
}

}  // namespace shm_tensor
