#include "device/own_pool.h"

#include <numeric>

#include "device/pool_layout.h"
#include "os/error.h"

namespace shm_tensor::cuda {
namespace {

// As torch aligns its own tensors; libraries choose slower kernels below 256.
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
  gpu->write(memory_.at(pattern_offset(pool_bytes)), known_pattern().data(), sizeof(Pattern));
}

void OwnPool::accept(const DeviceAnswer& answer) {
  const std::lock_guard lock(mutex_);
  read_ = open_slot_events(gpu_, answer.read);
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
    try {
      self->move_fence(stream);
    } catch (const Error&) {
      return;  // The context is broken or gone, and the next call says so.
    }
    self->blocks_.at(offset).held = false;
    self->free_if_unused(offset);
  };
  return {reinterpret_cast<std::byte*>(memory_.at(*offset)), drop};  // NOLINT(*-int-to-ptr)
}

std::optional<OwnPool::Loan> OwnPool::lend(Pointer data, std::size_t size, bool verify,
                                           Stream stream) {
  const std::lock_guard lock(mutex_);
  reclaim_finished();
  if (free_slots_.empty()) reclaim_by_waiting(stream);
  if (free_slots_.empty()) return std::nullopt;

  const auto held = blocks_.find(data - memory_.at(0));
  const bool handed_over =
      held != blocks_.end() && held->second.held && !held->second.lent && held->second.size == size;
  const auto offset = handed_over ? held->first : allocate(size, stream);
  if (!offset) return std::nullopt;
  // The slot's checksum may still be in use too.
  if (handed_over) wait_for_fence(stream);
  blocks_.try_emplace(*offset, Block{size, false, false});

  const Loan loan{{*offset, free_slots_.back()}, size, !handed_over};
  try {
    const Pointer sum = verify ? memory_.at(sum_offset(offer_.pool_bytes, loan.ticket.slot)) : 0;
    gpu_->copy(handed_over ? 0 : memory_.at(*offset), data, size, sum, stream);
    written_[loan.ticket.slot].record(stream);
  } catch (const Error&) {
    free_if_unused(*offset);
    throw;
  }
  free_slots_.pop_back();
  blocks_.at(*offset).lent = true;
  loans_.emplace(loan.ticket.slot, loan);
  return loan;
}

std::optional<std::uint64_t> OwnPool::allocate(std::size_t size, Stream stream) {
  if (block_bytes(size) > offer_.pool_bytes) return std::nullopt;
  auto offset = allocator_.allocate(block_bytes(size));
  while (!offset && !cooling_.empty()) {
    reclaim_by_waiting(stream);
    offset = allocator_.allocate(block_bytes(size));
  }
  if (offset) wait_for_fence(stream);
  return offset;
}

void OwnPool::take_back(std::uint64_t slot) { cool(slot, read_); }
void OwnPool::withdraw(std::uint64_t slot) { cool(slot, written_); }

void OwnPool::cool(std::uint64_t slot, const std::vector<Event>& last_use) {
  const std::lock_guard lock(mutex_);
  const auto loan = loans_.find(slot);
  if (loan == loans_.end()) throw_malformed("the peer returned a GPU block that it did not have");
  cooling_.push_back({loan->second.ticket, &last_use[slot]});
  loans_.erase(loan);
}

void OwnPool::reclaim_finished() {
  for (; !cooling_.empty() && cooling_.front().last_use->reached(); cooling_.pop_front()) {
    reclaim(cooling_.front().ticket);
  }
}

// Only when room is short, because it ties our stream to the pace of the peer's.
void OwnPool::reclaim_by_waiting(Stream stream) {
  if (cooling_.empty()) return;
  cooling_.front().last_use->make_wait(stream);
  move_fence(stream);
  reclaim(cooling_.front().ticket);
  cooling_.pop_front();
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

void OwnPool::on_peer_death() {
  const std::lock_guard lock(mutex_);
  release_waiters(*gpu_, read_);
}

bool OwnPool::drain(const Deadline& deadline, bool peer_too) const {
  return await_all(written_, deadline) && (!peer_too || await_all(read_, deadline));
}

}  // namespace shm_tensor::cuda
