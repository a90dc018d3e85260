#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "os/wakeup.h"
#include "transport/transport.h"
#include "wire/frame.h"

// The rings of frames between two processes. Their atomics also order every access to the pools: a
// frame publishes its payload, and a kRelease frame gives the block back. tests/memory_model checks
// this file as it is, with fewer slots.
namespace shm_tensor {

// The ring in front of each pool. Each field has two cache lines to itself, because the prefetcher
// fetches lines in pairs.
template <std::uint64_t kSlots>
struct SharedRing {
  struct alignas(128) Slot {
    std::atomic<std::uint64_t> number;  // The number of the frame in this slot, from 1.
    std::byte frame[sizeof(Frame)];
  };

  alignas(128) std::atomic<std::uint64_t> frames_read;
  alignas(128) std::atomic<std::uint32_t> reader_interest;  // An Interest, or 0 once woken.
  alignas(128) Wakeup readers_callers;
  alignas(128) std::atomic<int> writers_core;  // The core of its last post, plus one.
  std::atomic<bool> writer_has_left;           // It closed or aborted the channel, and did not die.
  alignas(4096) Slot slots[kSlots];
};

// One process's ends of two rings: it writes `out` and reads `in`. See Transport for the calls.
template <std::uint64_t kSlots>
class RingEnds {
 public:
  using Ring = SharedRing<kSlots>;

  Ring* out = nullptr;
  Ring* in = nullptr;
  std::shared_ptr<Doorbell> peer_bell;

  bool post(const Frame& frame, bool urgent) {
    if (!has_room(1)) {
      ring_peer(Interest::kUrgentFrames);
      return false;
    }
    Slot& slot = out->slots[posted_ % kSlots];
    // Write the cache line that the reader polls last, so that it moves between cores only once.
    copy_lines(slot.frame, reinterpret_cast<const std::byte*>(&frame), frame.bytes_in_use());
    std::memcpy(slot.frame, &frame, kInOneLine);
    slot.number.store(++posted_, std::memory_order_release);
    ring_peer(urgent ? Interest::kUrgentFrames : Interest::kEverything);
    return true;
  }

  bool poll(Frame& frame) {
    __builtin_prefetch(in->slots[polled_ % kSlots].frame + kInOneLine);
    const std::byte* const next = next_frame();
    if (next == nullptr) return false;
    std::memcpy(static_cast<void*>(&frame), next, kInOneLine);
    copy_lines(reinterpret_cast<std::byte*>(&frame), next, frame.bytes_in_use());
    if (++polled_ % kReportEvery == 0) {
      in->frames_read.store(polled_, std::memory_order_release);
      ring_peer(Interest::kEverything);
    }
    return true;
  }

  FrameKind next_kind() const {
    const std::byte* const next = next_frame();
    return next == nullptr ? FrameKind{} : static_cast<FrameKind>(next[offsetof(Frame, kind)]);
  }

  bool has_room(std::size_t frames) const {
    return posted_ - out->frames_read.load(std::memory_order_acquire) <= kSlots - frames;
  }

  bool peer_awaits(Interest interest) const {
    return out->reader_interest.load(std::memory_order_relaxed) >=
           static_cast<std::uint32_t>(interest);
  }

  std::uint64_t posted() const { return posted_; }

  void arm(Interest interest) {
    const auto wanted = static_cast<std::uint32_t>(interest);
    if (in->reader_interest.load(std::memory_order_relaxed) == wanted) return;
    in->reader_interest.store(wanted, std::memory_order_relaxed);
    // Pairs with the fence in ring_peer(): either we see the peer's frame, or it sees our interest.
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

 private:
  using Slot = typename Ring::Slot;

  // How often the reader updates `frames_read`. Each update moves a cache line between cores.
  static constexpr std::uint64_t kReportEvery = (kSlots + 3) / 4;
  // How many of a frame's bytes lie in the slot's first cache line, and in its first two.
  static constexpr std::size_t kInOneLine = 64 - sizeof(std::uint64_t);
  static constexpr std::size_t kInTwoLines = kInOneLine + 64;

  const std::byte* next_frame() const {
    const Slot& slot = in->slots[polled_ % kSlots];
    return slot.number.load(std::memory_order_acquire) == polled_ + 1 ? slot.frame : nullptr;
  }

  // Copies the part of a frame of `size` bytes that lies beyond the slot's first cache line.
  static void copy_lines(std::byte* to, const std::byte* from, std::size_t size) {
    constexpr std::size_t kOne = kInOneLine;
    constexpr std::size_t kTwo = kInTwoLines;
    if (size > kOne) std::memcpy(to + kOne, from + kOne, kTwo - kOne);
    if (size > kTwo) std::memcpy(to + kTwo, from + kTwo, sizeof(Frame) - kTwo);
  }

  // Wakes the peer, if the interest that it has armed is `needed` or more.
  void ring_peer(Interest needed) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!peer_awaits(needed)) return;
    const std::uint32_t interest = out->reader_interest.exchange(0);
    if (interest == static_cast<std::uint32_t>(Interest::kWakeCallers)) {
      out->readers_callers.wake_all();
    } else if (interest != 0) {
      peer_bell->ring();
    }
  }

  std::uint64_t posted_ = 0;
  std::uint64_t polled_ = 0;
};

}  // namespace shm_tensor
