#include "device/staging.h"

#include <cstring>

#include "device/async_deleter.h"

namespace shm_tensor::cuda {
namespace {

// Returns a spare buffer's size: `size` plus at most a quarter, so that buffers can be reused for
// tensors of varying length.
std::size_t spare_bytes(std::size_t size) {
  std::size_t step = 4096;
  while (step * 8 < size) step *= 2;
  return (size + step - 1) / step * step;
}

// Returns the size of a download's parts. The transport sends one while the GPU copies the next.
std::size_t part_bytes(std::size_t size) {
  constexpr std::size_t kMiB = 1 << 20;
  return std::max(2 * kMiB, size / 16 / kMiB * kMiB);
}

}  // namespace

Staging::Staging(GpuPtr gpu, const std::pair<Pool, Pool>& pools) : gpu_(std::move(gpu)) {
  const Gpu::Use use(*gpu_);
  for (const Pool& pool : {pools.first, pools.second}) {
    // Pin a second mapping of the pool. If received CPU tensors were themselves pinned,
    // .to(non_blocking=True) could read them after their block had gone back to the sender.
    const Buffer alias = map_again(pool.bytes, pool.size());
    if (alias && gpu_->driver.cuMemHostRegister_v2(alias.get(), pool.size(),
                                                   kHostRegisterPortable) == kSuccess) {
      aliases_.emplace_back(pool, alias);
    }
  }
}

Staging::~Staging() {
  await_before_freeing([this] { return release_finished(); });
  const Gpu::Use use(*gpu_);
  for (const auto& [pool, alias] : aliases_) {
    if (gpu_->driver.cuMemHostUnregister(alias.get()) != kSuccess) keep_until_exit(alias);
  }
}

std::byte* Staging::pinned(const std::byte* bytes) const {
  for (const auto& [pool, alias] : aliases_) {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(bytes) -
                                  reinterpret_cast<std::uintptr_t>(pool.bytes.get());
    if (offset < pool.size()) return alias.get() + offset;
  }
  return nullptr;
}

Buffer Staging::take_spare(std::size_t size) {
  std::size_t capacity = spare_bytes(size);
  Buffer spare;
  {
    const std::lock_guard lock(spares_mutex_);
    if (const auto found = spares_.lower_bound(capacity); found != spares_.end()) {
      std::tie(capacity, spare) = *found;
      spares_.erase(found);
    }
  }
  if (!spare) spare = allocate_pinned(gpu_, capacity);
  std::byte* const bytes = spare.get();
  return {bytes, [weak = weak_from_this(), capacity, spare](std::byte*) mutable {
            const auto self = weak.lock();
            if (!self || self->gpu_->in_forked_child()) return;
            const std::lock_guard lock(self->spares_mutex_);
            self->spares_.emplace(capacity, std::move(spare));
          }};
}

void Staging::download(Send& send, Buffer block, Pointer from, const Event& produced) {
  const std::size_t size = send.descriptor.tensor_bytes();
  std::byte* to = pinned(block.get());
  if (to == nullptr) {
    block = take_spare(size);
    to = block.get();
  }
  Stream stream = gpu_->download_stream();
  const std::size_t part = part_bytes(size);
  const auto copied = std::make_shared<std::vector<Event>>();
  while (copied->size() * part < size) copied->emplace_back(gpu_, false);
  produced.make_wait(stream);
  for (std::size_t at = 0; at < size; at += part) {
    gpu_->download(to + at, from + at, std::min(part, size - at), stream);
    (*copied)[at / part].record(stream);
  }
  in_use_.emplace_back(std::shared_ptr<const Event>(copied, &copied->back()), block);

  send.data = block.get();
  send.keepalive = std::make_shared<std::pair<std::shared_ptr<void>, Buffer>>(
      std::move(send.keepalive), std::move(block));
  send.bytes_ready = [copied, part, size, parts = std::size_t{0}]() mutable {
    while (parts < copied->size() && (*copied)[parts].reached()) ++parts;
    return std::min(parts * part, size);
  };
}

void Staging::upload(Pointer to, Buffer from, std::size_t size, Stream stream) {
  const std::byte* source = pinned(from.get());
  if (source == nullptr) {
    Buffer spare = take_spare(size);
    source = static_cast<std::byte*>(std::memcpy(spare.get(), from.get(), size));
    from = std::move(spare);
  }
  const auto copied = std::make_shared<Event>(gpu_, false);
  gpu_->upload(to, source, size, stream);
  copied->record(stream);
  in_use_.emplace_back(copied, std::move(from));
}

bool Staging::release_finished() {
  while (!in_use_.empty() && in_use_.front().first->reached()) in_use_.pop_front();
  return in_use_.empty();
}

}  // namespace shm_tensor::cuda
