#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <stdexcept>

#include "channel/operation.h"

namespace shm_tensor {

// An incoming message, from its first frame until it is delivered or dropped. Its bytes may still
// be arriving in any state but kDelivered.
class Message : public Subject {
 public:
  enum class State : std::uint8_t {
    kQueued,     // No receive is matched yet. Its pieces go to the backlog.
    kThrottled,  // The backlog is full, so its pieces stay in the staging area.
    kPolled,     // try_receive() has asked for it, so the backlog's limit does not apply.
    kMatched,    // `receive` is matched with it.
    kDelivered,  // That receive is done.
    kDropped,    // The sender withdrew it, or the channel was closed.
  };

  // Where its bytes are stored.
  enum class Memory : std::uint8_t {
    kNone,     // Nowhere yet, or in the receive's `out`.
    kView,     // They stay in its block, and `buffer` is a view of that.
    kBacklog,  // In `buffer`, which counts against the backlog's limit.
    kHeap,     // In `buffer`.
  };

  static constexpr bool may_go(State from, State to) {
    constexpr bool kTransitions[6][6] = {
        // To: queued, throttled, polled, matched, delivered, dropped.
        {false, true, false, true, false, true},     // From queued.
        {true, false, true, true, false, true},      // From throttled.
        {false, true, false, true, false, true},     // From polled.
        {true, false, false, false, true, true},     // From matched.
        {false, false, false, false, false, false},  // From delivered.
        {false, false, false, false, false, true},   // From dropped, as more of it arrives.
    };
    return kTransitions[static_cast<int>(from)][static_cast<int>(to)];
  }

  bool is(State state) const { return state_ == state; }
  void become(State next) {
    if (!may_go(state_, next)) throw std::logic_error("a message made an impossible transition");
    state_ = next;
  }

  std::size_t backlog_cost() const { return size + 256; }

  bool is_in_pieces() const { return !block && !is_inline; }
  Route route() const {
    if (is_inline) return Route::kRing;
    return route_of(descriptor.placement, block ? Route::kBlock : Route::kPieces);
  }

  std::uint64_t number = 0;      // Its position among the peer's messages, from 1.
  Clock::time_point arrived_at;  // Set only if no receive was waiting.
  Descriptor descriptor;
  std::size_t size = 0;
  std::optional<std::uint64_t> block;  // The block's offset, if it has one.
  std::list<Extent> pieces;            // Arrived, and not yet copied.
  bool is_inline = false;              // It came in its frame, and is now in `inline_bytes`.
  std::array<std::byte, Frame::kInlineBytes> inline_bytes;
  std::size_t arrived = 0;
  std::size_t consumed = 0;  // Bytes copied or viewed so far, and counted in `checksum`.
  std::uint64_t checksum = 0;
  std::uint64_t senders_checksum = 0;
  Memory memory = Memory::kNone;
  Buffer buffer;
  std::shared_ptr<Receive> receive;  // Set while it is matched.
  std::shared_ptr<void> progress;    // See Channel::give_back().
  bool in_run_queue = false;

 private:
  State state_ = State::kQueued;
};

}  // namespace shm_tensor
