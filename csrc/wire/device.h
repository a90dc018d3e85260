#pragma once

#include <array>
#include <cstdint>

#include "wire/record.h"

// Records for CUDA IPC. They travel as ordinary messages, all but the Ticket on reserved tags.
namespace shm_tensor {

// How many tensors can lie in a device pool at once. Each slot has its own pair of events.
constexpr std::uint32_t kDeviceSlots = 128;

constexpr std::int64_t kDeviceOfferTag = -2;
constexpr std::int64_t kDeviceAnswerTag = -3;
constexpr std::int64_t kDeviceReturnTag = -4;
constexpr std::int64_t kDeviceFarewellAckTag = -5;
constexpr std::int64_t kDeviceFarewellTag = kUrgentTag;
// A closing sender resends, through the host, what still lies in its pool.
constexpr std::int64_t device_rescue_tag(std::uint64_t slot) {
  return -1000 - static_cast<std::int64_t>(slot);
}

struct IpcHandle {
  std::array<std::uint8_t, 64> bytes{};
};
using SlotHandles = std::array<IpcHandle, kDeviceSlots>;
using GpuUuid = std::array<std::uint8_t, 16>;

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

struct DeviceAnswer {
  Text<512> refusal;  // Empty if the pool was opened and its pattern read.
  std::uint8_t is_open = 0;
  SlotHandles read;

  void validate() const {}
};

struct Farewell {
  enum class Step : std::uint8_t {
    kLeaving,        // No more tickets will be sent or used. The peer acknowledges it.
    kImportsClosed,  // The peer may free what it has shared, and closes its own imports.
  };
  Step step = Step::kLeaving;

  void validate() const {
    if (step > Step::kImportsClosed) throw_malformed("an impossible farewell");
  }
};

struct Ticket {
  std::uint64_t offset = 0;
  std::uint64_t slot = 0;

  void validate() const {
    if (slot >= kDeviceSlots || offset % kAlignment != 0) throw_malformed("an impossible ticket");
  }
};

}  // namespace shm_tensor
