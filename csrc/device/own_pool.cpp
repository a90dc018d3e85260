#include "device/own_pool.h"

#include <numeric>

#include "device/pool_layout.h"
#include "os/error.h"

namespace shm_tensor::cuda {
namespace {

// Rounds a size up to torch's alignment. Libraries choose slower kernels below 256 bytes.
constexpr std::size_t block_bytes(std::size_t size) { return (size + 511) / 512 * 512; }

}  // namespace

OwnPool::OwnPool(const GpuPtr& gpu, std::size_t pool_bytes)
    : gpu_(gpu),
      // CUDA shares whole 2 MiB pages, so the allocation must not end inside one.
      memory_(gpu, ((pattern_offset(pool_bytes) + sizeof(Pattern)) | ((2 << 20) - 1)) + 1),
      offer_{pool_bytes, gpu->uuid(), memory_.share(), {}},
      written_(make_slot_events(gpu, offer_.written)),
      fence_(gpu, false),
      allocator_({0, pool_bytes}),
      free_slots_(kDeviceSlots) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

Pointer OwnPool::pattern_address() const { return memory_.at(pattern_offset(offer_.pool_bytes)); }

void OwnPool::accept(const DeviceAnswer& answer, AsyncDeleter& imports) {
  const std::lock_guard lock(mutex_);
  read_ = imports.make<std::vector<Event>>(open_slot_events(gpu_, answer.read));
}

Buffer OwnPool::hold(std::size_t size, Stream stream) {
  const std::lock_guard lock(mutex_);
  reclaim_finished();
  const auto offset = allocate(size, stream);
  if (!offset) return nullptr;
  blocks_.emplace(*offset, Block{size, true, false});
  const auto drop = [self = shared_from_this(), offset = *offset, stream](std::byte*) {
    if (self->gpu_->in_forked_child()) return;
    const std::lock_guard dropping(self->mutex_);
    self->dropped_.emplace_back(offset, stream);
    try {
      self->reclaim_dropped();
    } catch (const Error&) {
      return;  // The context is broken or gone, and the next call says so.
    }
  };
  return {reinterpret_cast<std::byte*>(memory_.at(*offset)), drop};  // NOLINT(*-int-to-ptr)
}

std::optional<OwnPool::Loan> OwnPool::lend(Pointer data, std::size_t size, bool may_hand_over,
                                           bool verify, Stream stream) {
  const std::lock_guard lock(mutex_);
  reclaim_finished();
  if (free_slots_.empty()) return std::nullopt;

  const auto held = blocks_.find(data - memory_.at(0));
  const bool handed_over = may_hand_over && held != blocks_.end() && held->second.held &&
                           !held->second.lent && held->second.size == size;
  const auto offset = handed_over ? held->first : allocate(size, stream);
  if (!offset) return std::nullopt;
  blocks_.try_emplace(*offset, Block{size, false, false});

  const Loan loan{{*offset, free_slots_.back()}, size, !handed_over, loans_made_ + 1};
  try {
    const Pointer sum = verify ? memory_.at(sum_offset(offer_.pool_bytes, loan.ticket.slot)) : 0;
    gpu_->copy(handed_over ? 0 : memory_.at(*offset), data, size, sum, stream);
    written_[loan.ticket.slot].record(stream);
  } catch (const Error&) {
    free_if_unused(*offset);
    throw;
  }
  ++loans_made_;
  free_slots_.pop_back();
  blocks_.at(*offset).lent = true;
  loans_.emplace(loan.ticket.slot, loan);
  return loan;
}

std::optional<std::uint64_t> OwnPool::allocate(std::size_t size, Stream stream) {
  if (block_bytes(size) > offer_.pool_bytes) return std::nullopt;
  const auto offset = allocator_.allocate(block_bytes(size));
  if (offset) wait_for_fence(stream);
  return offset;
}

void OwnPool::on_returned(std::uint64_t slot) { end_loan(slot, true); }
void OwnPool::withdraw(std::uint64_t slot) { end_loan(slot, false); }

void OwnPool::end_loan(std::uint64_t slot, bool was_received) {
  const std::lock_guard lock(mutex_);
  const auto loan = loans_.find(slot);
  if (loan == loans_.end()) throw_malformed("the peer returned a GPU block that it did not have");
  pending_frees_.push_back({loan->second.ticket, was_received});
  loans_.erase(loan);
}

const Event& OwnPool::last_use(const PendingFree& pending) const {
  return (pending.was_received ? *read_ : written_)[pending.ticket.slot];
}

// Frees the blocks whose tensors were dropped, behind the fence. It stops at a stream that is
// capturing, where recording the fence would make it a part of the graph.
void OwnPool::reclaim_dropped() {
  for (; !dropped_.empty() && !gpu_->is_capturing(dropped_.front().second); dropped_.pop_front()) {
    const auto [offset, stream] = dropped_.front();
    move_fence(stream);
    blocks_.at(offset).held = false;
    free_if_unused(offset);
  }
}

void OwnPool::reclaim_finished() {
  reclaim_dropped();
  for (; !pending_frees_.empty() && last_use(pending_frees_.front()).reached();
       pending_frees_.pop_front()) {
    reclaim(pending_frees_.front().ticket);
  }
}

void OwnPool::reclaim(const Ticket& ticket) {
  free_slots_.push_back(ticket.slot);
  blocks_.at(ticket.offset).lent = false;
  free_if_unused(ticket.offset);
}

void OwnPool::free_if_unused(std::uint64_t offset) {
  const Block block = blocks_.at(offset);
  if (block.held || block.lent) return;
  allocator_.release({offset, block_bytes(block.size)});
  blocks_.erase(offset);
}

void OwnPool::wait_for_fence(Stream stream) {
  fence_pending_ = fence_pending_ && !fence_.reached();
  if (fence_pending_) fence_.make_wait(stream);
}

void OwnPool::move_fence(Stream stream) {
  wait_for_fence(stream);
  fence_.record(stream);
  fence_pending_ = true;
}

std::vector<OwnPool::Loan> OwnPool::loans() {
  const std::lock_guard lock(mutex_);
  std::vector<Loan> all;
  all.reserve(loans_.size());
  for (const auto& [slot, loan] : loans_) all.push_back(loan);
  return all;
}

bool OwnPool::has_room_or_freed(std::size_t size, std::uint64_t loan) {
  const std::lock_guard lock(mutex_);
  reclaim_finished();
  if (loans_made_ - (kDeviceSlots - free_slots_.size()) >= loan) return true;
  const auto fits = [&](const auto& run) { return run.second >= block_bytes(size); };
  return !free_slots_.empty() &&
         std::any_of(allocator_.free_runs().begin(), allocator_.free_runs().end(), fits);
}

bool OwnPool::has_pending_frees() {
  const std::lock_guard lock(mutex_);
  return !pending_frees_.empty();
}

bool OwnPool::is_read() {
  const std::lock_guard lock(mutex_);
  return !read_ || all_reached(*read_);
}

void OwnPool::close_imports() {
  const std::lock_guard lock(mutex_);
  read_.reset();
}

}  // namespace shm_tensor::cuda
