#pragma once

#include <array>
#include <cstdint>

#include "wire/record.h"

// The records of the CUDA IPC protocol. They travel as ordinary messages: a Ticket on its tensor's
// tag, and the rest, including a returned Ticket, on the reserved tags below.
namespace shm_tensor {

// How many tensors can be in transit through a device pool. Each slot has its own pair of events.
constexpr std::uint32_t kDeviceSlots = 128;

constexpr std::int64_t kDeviceOfferTag = -2;
constexpr std::int64_t kDeviceAnswerTag = -3;
constexpr std::int64_t kDeviceReturnTag = -4;
constexpr std::int64_t kDeviceCloseAckTag = -5;
constexpr std::int64_t kDeviceCloseTag = kUrgentTag;
// Returns the tag on which a closing sender resends a slot's tensor through the host.
constexpr std::int64_t device_resend_tag(std::uint64_t slot) {
  return -1000 - static_cast<std::int64_t>(slot);
}

struct IpcHandle {
  std::array<std::uint8_t, 64> bytes{};
};
using SlotHandles = std::array<IpcHandle, kDeviceSlots>;
using GpuUuid = std::array<std::uint8_t, 16>;

// The sender's IPC handles: its pool, and the events that follow its writes.
struct DeviceOffer {
  std::uint64_t pool_bytes = 0;
  GpuUuid gpu{};
  IpcHandle memory;
  SlotHandles written;

  void validate() const {
    if (pool_bytes > kMaxPoolBytes || pool_bytes % kAlignment != 0) {
      throw_malformed("an impossible device pool size");
    }
  }
};

// The receiver's reply to an offer, with the events that follow its reads.
struct DeviceAnswer {
  Text<512> refusal;  // Empty if the pool was opened and its pattern read.
  std::uint8_t is_open = 0;
  SlotHandles read;

  void validate() const {}
};

// Says that no more tickets will be sent or used. The peer acknowledges it.
struct CloseNotice {
  std::uint8_t unused = 0;

  void validate() const {}
};

// Where a tensor lies in the sender's device pool, and which slot's events guard it.
struct Ticket {
  std::uint64_t offset = 0;
  std::uint64_t slot = 0;

  void validate() const {
    if (slot >= kDeviceSlots || offset % kAlignment != 0) throw_malformed("an impossible ticket");
  }
};

}  // namespace shm_tensor
