// How a channel ends, and how its memory goes back.

#include "channel/call.h"

namespace shm_tensor {

// A block of a pool that a caller holds. Its end gives the block back.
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
    if (channel.link_.backed_up()) channel.hand_over();
  }

 private:
  std::shared_ptr<Channel> channel_;
  Pool pool_;
  Extent block_;
  bool incoming_;
  Lease lease_;
};

Buffer Channel::lease(const Pool& pool, Extent block, bool incoming) {
  return {std::make_shared<HeldBlock>(shared_from_this(), pool, block, incoming),
          pool.bytes.get() + block.offset};
}

void Channel::close(const Deadline& deadline) {
  if (in_forked_child()) return;
  Call call(*this);
  if (link_.is_closing) return;
  const Finally finish{[&] { shut_down(call); }};
  begin_closing();
  const auto flushed = [&] { return !sender_.busy(); };
  if (!drive(call, deadline, nullptr, flushed, [] {})) {
    throw timeout_error(deadline, sender_.why_stalled())
        .after("rank " + std::to_string(options().rank) +
               " closed its channel with tensors unsent: ");
  }
  if (ending_) return;
  // Only a courtesy: without it the peer hears that we died, and still gets every message.
  const std::uint64_t farewell = link_.post(FrameKind::kClose, true, {}, frames_read_);
  const Deadline briefly(std::clamp(deadline.seconds(), 0.05, 1.0));
  while (!ending_ && link_.transport->delivered() < farewell && !briefly.expired()) {
    if (!step()) call.unlocked([] { std::this_thread::sleep_for(std::chrono::microseconds(100)); });
  }
}

void Channel::abort() {
  if (in_forked_child()) return;
  Call call(*this);
  if (link_.is_closing) return;
  begin_closing();
  shut_down(call);
}

// Notes what was never received, which may be why a job ends, and then drops it.
void Channel::begin_closing() {
  step();
  link_.is_closing = true;
  link_.recorder.list_polls(left_at_close_);
  for (Record& poll : left_at_close_) poll.finished = Clock::now();
  receiver_.list_unasked(left_at_close_);
  receiver_.shut(closed_error());
}

void Channel::shut_down(Call& call) {
  step();  // Reads the last releases.
  end(closed_error());
  stopping_ = true;
  changed_->wake_all();
  if (observer_) std::exchange(observer_, nullptr)->on_close(take_snapshot());
  link_.transport->wake();
  call.unlocked([&] { progress_thread_.join(); });
  discard_unused_pages();
  link_.discard(std::make_shared<std::function<void()>>(std::exchange(attendant_, nullptr)));
  link_.discard(std::move(link_.transport));
  link_.discard(
      std::exchange(changed_, std::make_shared<Wakeup>()));  // It may be in a pool's region.
}

// One held tensor keeps its pool mapped, so the other pages are freed one by one. In shared memory
// each side frees only what is its own: the sender its free blocks, the receiver those lent to it.
void Channel::discard_unused_pages() {
  const Transport& transport = *link_.transport;
  for (const Extent& unused : sender_.unused()) transport.outbox().discard(unused);
  if (!transport.shares_memory() && transport.inbox().region) {
    Lease::discard_unleased(*transport.inbox().region);
  }
}

}  // namespace shm_tensor
