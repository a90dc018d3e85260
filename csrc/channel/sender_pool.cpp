// The sender's accounting of the outbox: which blocks are held by a tensor or lent to the peer.

#include "channel/sender.h"

namespace shm_tensor {

std::optional<std::uint64_t> Sender::allocate(Allocator& from, Use use) {
  if (spare_ && &from == &blocks_ && spare_.mapped().length == use.length) {
    spare_.mapped() = use;
    return uses_.insert(std::move(spare_)).position->first;
  }
  free_spare();
  const auto offset = from.allocate(use.length);
  if (!offset) return std::nullopt;
  try {
    shared_.transport->outbox().reserve({*offset, use.length});
  } catch (const Error&) {
    // Treat a pool that cannot grow as full. The staging area is always reserved.
    from.release({*offset, use.length});
    return std::nullopt;
  }
  uses_.emplace(*offset, use);
  return offset;
}

std::optional<std::uint64_t> Sender::lend(Allocator& from, std::size_t length) {
  return allocate(from, {length, false, true});
}

bool Sender::reclaim(const Frame& frame) {
  if (frame.kind == FrameKind::kRelease) return on_release(frame.data.offset);
  if (frame.kind != FrameKind::kCredit || frame.count > kInlineCredits - inline_credits_) {
    return false;
  }
  inline_credits_ += frame.count;
  return true;
}

bool Sender::on_release(std::uint64_t offset) {
  const auto use = uses_.find(offset);
  if (use == uses_.end() || !use->second.lent) return false;
  if (offset >= pool_bytes_) peer_backlog_.reset();
  use->second.lent = false;
  free_if_unused(use);
  return true;
}

std::optional<std::uint64_t> Sender::hold_block(std::size_t size) {
  return allocate(blocks_, {size, true, false});
}

bool Sender::drop_block(std::uint64_t offset) {
  const auto use = uses_.find(offset);
  use->second.held = false;
  return free_if_unused(use);
}

bool Sender::free_if_unused(std::unordered_map<std::uint64_t, Use>::iterator use) {
  if (use->second.held || use->second.lent) return false;
  free_spare();
  spare_ = uses_.extract(use);
  if (spare_.key() >= pool_bytes_) free_spare();
  return true;
}

void Sender::free_spare() {
  if (!spare_) return;
  (spare_.key() >= pool_bytes_ ? staging_ : blocks_)
      .release({spare_.key(), spare_.mapped().length});
  spare_ = {};
}

std::vector<Extent> Sender::unused() {
  free_spare();
  std::vector<Extent> parts;
  for (const Allocator* allocator : {&blocks_, &staging_}) {
    for (const auto& [offset, length] : allocator->free_runs()) parts.push_back({offset, length});
  }
  return parts;
}

}  // namespace shm_tensor
