#pragma once

#include <cstddef>
#include <memory>

#include "sharing.h"

// Device and pinned memory. The host cannot read a device address: the bytes lie elsewhere.
namespace stand_in {

struct Allocation {
  enum Kind : std::uint8_t { kDevice, kImported, kPinned, kRegistered };

  Kind kind;
  Context* context;
  std::byte* address;
  std::byte* bytes;
  std::size_t size;
  int fd = -1;
  std::unique_ptr<Shared> shared;

  bool is_on_host() const { return kind == kPinned || kind == kRegistered; }
};

// Some bytes that queued work will use. Without an owner they are pageable host memory.
struct Span {
  std::byte* bytes = nullptr;
  std::shared_ptr<Allocation> owner;

  bool is_on_device() const { return owner && !owner->is_on_host(); }
};

Span find_span(const Call& call, const void* address, std::size_t size);
Span device_span(const Call& call, std::uint64_t address, std::size_t size);

// Each of these returns CUDA's code.
int allocate(Call& call, void* result, std::size_t size, Allocation::Kind kind);
int register_host_memory(Call& call, void* bytes, std::size_t size);
// It waits for the whole context, as freeing may.
int release(Call& call, const void* address, Allocation::Kind kind);
int export_memory(Call& call, void* result, const void* address);
int import_memory(Call& call, void* result, const void* exported);

int queue_copy(Call& call, const Span& to, const Span& from, std::size_t size, void* stream);
int queue_fill(Call& call, const Span& to, std::size_t size, std::string element, void* stream);
int queue_checksum(Call& call, std::uint64_t to, std::uint64_t from, std::size_t size,
                   std::uint64_t sum, void* stream);

}  // namespace stand_in
