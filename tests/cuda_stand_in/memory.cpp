#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "kernels/copy_checksum.h"

namespace stand_in {
namespace {

std::map<const std::byte*, std::shared_ptr<Allocation>>& allocations() {
  static auto* const all = new std::map<const std::byte*, std::shared_ptr<Allocation>>;
  return *all;
}

std::byte* unreadable_addresses(std::size_t size) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<std::byte*>(::mmap(nullptr, size, PROT_NONE, kFlags, -1, 0));
}

std::byte* anonymous_bytes(std::size_t size) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS;
  return static_cast<std::byte*>(::mmap(nullptr, size, PROT_READ | PROT_WRITE, kFlags, -1, 0));
}

int add(Allocation made, void* result) {
  std::byte* const address = made.address;
  if (result != nullptr) std::memcpy(result, static_cast<const void*>(&address), sizeof address);
  ++made.context->process->allocations;
  if (made.kind == Allocation::kDevice) made.context->process->device_bytes += made.size;
  allocations().emplace(address, std::make_shared<Allocation>(std::move(made)));
  return kSuccess;
}

Stream& working_stream(const Call& call, void* handle) {
  Stream& stream = call.stream(handle);
  call.require(!call.is_strict || !stream.capture, "the work would become a part of a graph");
  return stream;
}

}  // namespace

Span find_span(const Call& call, const void* address, std::size_t size) {
  auto* const start = static_cast<std::byte*>(const_cast<void*>(address));
  const auto next = allocations().upper_bound(start);
  if (next == allocations().begin()) return {start};
  const std::shared_ptr<Allocation>& owner = std::prev(next)->second;
  const auto offset = static_cast<std::size_t>(start - owner->address);
  if (offset >= owner->size) return {start};
  call.require(offset + size <= owner->size, "the bytes go past the end of their allocation");
  call.require(owner->context->process == call.context.process, "the memory is another process's");
  return {owner->bytes + offset, owner};
}

Span device_span(const Call& call, std::uint64_t address, std::size_t size) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  Span span = find_span(call, reinterpret_cast<const void*>(address), size);
  call.require(span.is_on_device(), "that is not device memory");
  return span;
}

int allocate(Call& call, void* result, std::size_t size, Allocation::Kind kind) {
  if (call.breaks_capture()) return kCaptureUnsupported;
  if (size == 0) return kInvalidValue;
  Allocation made{kind, &call.context, nullptr, nullptr, size};
  if (kind == Allocation::kPinned) {
    made.address = made.bytes = anonymous_bytes(size);
  } else {
    made.fd = ::memfd_create("stand-in GPU", MFD_CLOEXEC);
    if (::ftruncate(made.fd, static_cast<off_t>(size)) != 0) return kOutOfMemory;
    made.bytes = map_descriptor(::getpid(), made.fd, size);
    made.address = unreadable_addresses(size);
  }
  std::memset(made.bytes, 0xcd, std::min<std::size_t>(size, 2 << 20));  // CUDA does not clear it.
  return add(std::move(made), result);
}

int register_host_memory(Call& call, void* bytes, std::size_t size) {
  if (call.breaks_capture()) return kCaptureUnsupported;
  call.require(!find_span(call, bytes, 1).owner, "the memory is already pinned");
  auto* const start = static_cast<std::byte*>(bytes);
  return add({Allocation::kRegistered, &call.context, start, start, size}, nullptr);
}

int release(Call& call, const void* address, Allocation::Kind kind) {
  if (call.breaks_capture()) return kCaptureUnsupported;
  const auto found = allocations().find(static_cast<const std::byte*>(address));
  call.require(found != allocations().end() && found->second->kind == kind, "no such allocation");
  const std::shared_ptr<Allocation> gone = found->second;
  allocations().erase(found);
  if (call.is_strict) {
    call.require(kind == Allocation::kDevice || gone.use_count() == 1,
                 "queued work still uses the memory");
    const bool is_exported = kind == Allocation::kDevice && gone->shared;
    call.require(!is_exported || !gone->shared->is_open_elsewhere(), "another process has it open");
  }
  call.await_context();
  --gone->context->process->allocations;
  if (kind == Allocation::kDevice) gone->context->process->device_bytes -= gone->size;
  if (kind != Allocation::kRegistered) ::munmap(gone->bytes, gone->size);
  if (gone->address != gone->bytes) ::munmap(gone->address, gone->size);
  if (gone->fd >= 0) ::close(gone->fd);
  return kSuccess;
}

int export_memory(Call& call, void* result, const void* address) {
  const auto owner = find_span(call, address, 1).owner;
  if (!owner || owner->kind != Allocation::kDevice) return kInvalidValue;
  call.require(owner->address == address, "a handle is for the start of an allocation");
  if (!owner->shared) owner->shared = std::make_unique<Shared>(*call.context.process);
  Handle handle = owner->shared->handle;
  handle.memory_fd = owner->fd;
  handle.gpu = visible_gpus().at(owner->context->ordinal);
  handle.size = owner->size;
  std::memcpy(result, &handle, sizeof handle);
  return kSuccess;
}

int import_memory(Call& call, void* result, const void* exported) {
  constexpr int kNoPeerAccess = 217;
  const Process& process = *call.context.process;
  Handle handle{};
  std::memcpy(&handle, exported, sizeof handle);
  if (!Shared::can_import(handle, process)) return kInvalidContext;
  const bool is_same_gpu = handle.gpu == visible_gpus().at(call.context.ordinal);
  if (!is_same_gpu && !process.has_peer_access) return kNoPeerAccess;
  std::byte* const bytes = process.maps_the_wrong_memory
                               ? anonymous_bytes(handle.size)
                               : map_descriptor(handle.pid, handle.memory_fd, handle.size);
  call.require(bytes != nullptr, "the exporter has freed the memory");
  return add({Allocation::kImported, &call.context, unreadable_addresses(handle.size), bytes,
              handle.size, -1, std::make_unique<Shared>(handle)},
             result);
}

int queue_copy(Call& call, const Span& to, const Span& from, std::size_t size, void* stream) {
  const bool is_pageable = !to.owner || !from.owner;
  call.require(!call.is_strict || !is_pageable, "pageable memory makes the host wait for the GPU");
  Stream& on = working_stream(call, stream);
  on.push([to, from, size] {
    std::memmove(to.bytes, from.bytes, size);
    return true;
  });
  if (is_pageable) call.await(on.last);
  return kSuccess;
}

int queue_fill(Call& call, const Span& to, std::size_t size, std::string element, void* stream) {
  working_stream(call, stream).push([to, size, element = std::move(element)] {
    std::memcpy(to.bytes, element.data(), element.size());
    for (std::size_t done = element.size(); done < size; done *= 2) {
      std::memcpy(to.bytes + done, to.bytes, std::min(done, size - done));
    }
    return true;
  });
  return kSuccess;
}

int queue_checksum(Call& call, std::uint64_t to, std::uint64_t from, std::size_t size,
                   std::uint64_t sum, void* stream) {
  const Span target = to != 0 ? device_span(call, to, size) : Span();
  const Span source = device_span(call, from, size);
  const Span total = device_span(call, sum, sizeof(std::uint64_t));
  call.require(call.stream(stream).context == &call.context, "the stream is another context's");
  working_stream(call, stream).push([target, source, total, size] {
    *reinterpret_cast<std::uint64_t*>(total.bytes) += shm_tensor::copy_checksum_thread(
        reinterpret_cast<unsigned char*>(target.bytes),
        reinterpret_cast<const unsigned char*>(source.bytes), size, 0, 1);
    return true;
  });
  return kSuccess;
}

}  // namespace stand_in
