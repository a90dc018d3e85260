#include "device/peer_pool.h"

#include "device/pool_layout.h"
#include "os/error.h"

namespace shm_tensor::cuda {
namespace {

const IpcHandle& reachable_memory(const Gpu& gpu, const DeviceOffer& offer) {
  if (!gpu.may_reach(offer.gpu)) throw Error(Fault::kOther, "the two GPUs have no peer access");
  return offer.memory;
}

}  // namespace

PeerPool::PeerPool(const GpuPtr& gpu, const DeviceOffer& offer, DeviceAnswer& answer)
    : gpu_(gpu),
      pool_bytes_(offer.pool_bytes),
      memory_(gpu, reachable_memory(*gpu, offer)),
      sums_(gpu, sum_offset(0, kDeviceSlots)),
      written_(open_slot_events(gpu, offer.written)),
      read_(make_slot_events(gpu, answer.read)) {
  // By way of our own memory, as tensors will go.
  static_assert(sizeof(Pattern) <= sum_offset(0, kDeviceSlots));
  Pattern found{};
  gpu->copy(sums_.at(0), memory_.at(pattern_offset(pool_bytes_)), found.size(), 0,
            gpu->own_stream());
  gpu->read(found.data(), sums_.at(0), found.size());
  if (found != known_pattern()) throw Error(Fault::kOther, "a test pattern arrived damaged");
}

void PeerPool::copy_out(const Ticket& ticket, Pointer to, std::size_t size, bool verify,
                        Stream stream) {
  if (!Extent{ticket.offset, size}.within(0, pool_bytes_)) {
    throw_malformed("the peer sent a GPU block outside its pool");
  }
  written_[ticket.slot].make_wait(stream);
  gpu_->copy(to, memory_.at(ticket.offset), size, verify ? sums_.at(sum_offset(0, ticket.slot)) : 0,
             stream);
  read_[ticket.slot].record(stream);
}

bool PeerPool::await_copy(const Ticket& ticket, const Deadline& deadline) const {
  return read_[ticket.slot].await(deadline);
}

bool PeerPool::checksums_agree(const Ticket& ticket) const {
  std::uint64_t ours = 0;
  std::uint64_t theirs = 0;
  gpu_->read(&ours, sums_.at(sum_offset(0, ticket.slot)), sizeof ours);
  gpu_->read(&theirs, memory_.at(sum_offset(pool_bytes_, ticket.slot)), sizeof theirs);
  return ours == theirs;
}

}  // namespace shm_tensor::cuda
