#include "device/peer_pool.h"

#include <cstring>

#include "device/peer_access.h"
#include "device/pool_layout.h"
#include "os/error.h"

namespace shm_tensor::cuda {
namespace {

constexpr std::size_t kSumBytes = sizeof(std::uint64_t);

const IpcHandle& reachable_memory(const Gpu& gpu, const DeviceOffer& offer) {
  if (!gpu.may_reach(offer.gpu)) throw Error(Fault::kOther, "the two GPUs have no peer access");
  check_peer_level(gpu.uuid(), offer.gpu);
  return offer.memory;
}

}  // namespace

PeerPool::Imports::Imports(const GpuPtr& gpu, const DeviceOffer& offer, Events copies)
    : memory(gpu, reachable_memory(*gpu, offer)),
      written(open_slot_events(gpu, offer.written)),
      read(std::move(copies)) {}

PeerPool::Imports::~Imports() {
  await_before_freeing([this] { return all_reached(*read); });
}

PeerPool::PeerPool(const GpuPtr& gpu, const DeviceOffer& offer, DeviceAnswer& answer,
                   AsyncDeleter& imports)
    : gpu_(gpu),
      pool_bytes_(offer.pool_bytes),
      sums_(gpu, kSumBytes * kDeviceSlots),
      host_sums_(allocate_pinned(gpu, 2 * kSumBytes * kDeviceSlots)),
      read_(std::make_shared<std::vector<Event>>(make_slot_events(gpu, answer.read))),
      imports_(imports.make<Imports>(gpu, offer, read_)) {
  // Read the pattern by way of our own device memory, as tensors will be read.
  static_assert(sizeof(Pattern) <= kSumBytes * kDeviceSlots);
  Stream stream = gpu->control_stream();
  gpu->copy(sums_.at(0), imports_->memory.at(pattern_offset(pool_bytes_)), sizeof(Pattern), 0,
            stream);
  gpu->download(host_sums_.get(), sums_.at(0), sizeof(Pattern), stream);
  read_->front().record(stream);
}

bool PeerPool::check_pattern() {
  if (!read_->front().reached()) return false;
  works_ = std::memcmp(host_sums_.get(), known_pattern().data(), sizeof(Pattern)) == 0;
  return true;
}

void PeerPool::copy_out(const Ticket& ticket, Pointer to, std::size_t size, bool verify,
                        Stream stream) {
  if (!Extent{ticket.offset, size}.within(0, pool_bytes_)) {
    throw_malformed("the peer sent a GPU block outside its pool");
  }
  const DeviceMemory& memory = imports_->memory;
  const Pointer sum = verify ? sums_.at(sum_offset(0, ticket.slot)) : 0;
  imports_->written[ticket.slot].make_wait(stream);
  gpu_->copy(to, memory.at(ticket.offset), size, sum, stream);
  if (verify) {
    const Pointer theirs = memory.at(sum_offset(pool_bytes_, ticket.slot));
    gpu_->download(host_sums(ticket), sum, kSumBytes, stream);
    gpu_->download(host_sums(ticket) + kSumBytes, theirs, kSumBytes, stream);
  }
  (*read_)[ticket.slot].record(stream);
}

bool PeerPool::await_copy(const Ticket& ticket, const Deadline& deadline) const {
  return (*read_)[ticket.slot].await(deadline);
}

bool PeerPool::checksums_agree(const Ticket& ticket) const {
  return std::memcmp(host_sums(ticket), host_sums(ticket) + kSumBytes, kSumBytes) == 0;
}

void PeerPool::on_peer_death() const {
  if (imports_) release_waiters(*gpu_, imports_->written);
}

std::byte* PeerPool::host_sums(const Ticket& ticket) const {
  return host_sums_.get() + 2 * kSumBytes * ticket.slot;
}

}  // namespace shm_tensor::cuda
