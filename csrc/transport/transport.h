#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "os/deadline.h"
#include "os/region.h"
#include "os/socket.h"
#include "os/wakeup.h"
#include "wire/frame.h"

namespace shm_tensor {

// One direction's memory: `pool_bytes` for whole messages, then the staging area.
struct Pool {
  Buffer bytes;
  std::size_t pool_bytes = 0;
  std::shared_ptr<Region> region;  // The region that holds `bytes`. Null for heap memory.

  // Returns a pool that fills `region` from `offset` on.
  static Pool in(const std::shared_ptr<Region>& region, std::size_t offset = 0) {
    return {buffer_at(region->bytes(), offset), region->size() - offset - kStagingBytes, region};
  }

  std::size_t size() const { return pool_bytes + kStagingBytes; }
  Extent staging() const { return {pool_bytes, kStagingBytes}; }

  bool contains(const std::byte* address) const {
    return reinterpret_cast<std::uintptr_t>(address) -
               reinterpret_cast<std::uintptr_t>(bytes.get()) <
           size();
  }

  void reserve(Extent part) const {
    if (region) region->reserve(bytes.get() + part.offset, part.length);
  }
  void discard(Extent part) const {
    if (region) region->discard(bytes.get() + part.offset, part.length);
  }
};

// Which of the peer's frames should end a sleep.
enum class Interest : std::uint32_t {
  kNothing,
  kUrgentFrames,
  kEverything,
  kWakeCallers,  // As kEverything, but wakes callers_wakeup() if the transport can.
};

// The interface of every transport. It carries frames in order, and makes each frame's payload in
// our outbox appear at the same offset in the peer's inbox. It knows nothing of messages.
//
// One thread at a time calls it, except that sleep() and wake() may overlap any call.
//
// A new one also needs a connect function that uses control.h and ends with probe(), a binding in
// python/connecting.cpp, an attempt in _connect/handshake.py, and a new kProtocolVersion.
// tests/native/test_conformance.cpp and test_faults.cpp say what it must do.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  const Pool& outbox() const { return outbox_; }
  const Pool& inbox() const { return inbox_; }

  // Whether our outbox is the peer's inbox, so that a payload of any size moves in no time.
  virtual bool shares_memory() const { return false; }
  // Whether no other process can hold a tensor in the inbox, so that we may free its pages.
  virtual bool owns_inbox() const { return true; }
  // Returns a socket to the peer that outlives the transport, if shares_memory(). Each rank hangs
  // up once it has nothing of the other's GPU open, and so does its death.
  virtual std::shared_ptr<Socket> lifeline() const { return nullptr; }
  // Whether a waiter should spin. False if frames come by other threads, which need the core.
  virtual bool worth_spinning() const { return true; }
  // Whether the peer last ran on the core that we are on, where spinning would only delay it.
  virtual bool peer_needs_this_core() const { return false; }
  // Returns how much to write before posting a frame, so that the peer's work overlaps ours.
  virtual std::size_t chunk_bytes() const = 0;

  // Sends the frame's payload and then the frame, without waiting for the peer. Returns false if
  // the peer must first read earlier frames. An `urgent` frame also wakes an idle peer.
  virtual bool post(const Frame& frame, bool urgent) = 0;
  // Takes the next frame, whose payload is then in the inbox. Returns false if there is none.
  virtual bool poll(Frame& frame) = 0;
  // Only the eager path calls these, and only if shares_memory(). They return whether that many
  // frames can be posted, whether a frame would wake the peer, and the kind of the next frame.
  virtual bool has_room(std::size_t /*frames*/) const { return false; }
  virtual bool peer_is_asleep() const { return true; }
  virtual FrameKind next_kind() const { return {}; }
  // Returns how many posted frames would reach the peer even if this process died now.
  virtual std::uint64_t delivered() const = 0;
  // Returns why the peer is gone, if it is. Frames that it delivered can still be polled.
  virtual std::optional<std::string> loss() const = 0;

  // Requests one wake-up. Frames that arrived before the call wake nobody, so poll afterwards.
  virtual void arm(Interest interest) = 0;
  // Sleeps until an armed frame, wake(), the peer's loss or `limit`. It may also return early.
  virtual void sleep(Clock::duration limit) = 0;
  virtual void wake() = 0;
  // Returns the futex on which the channel's callers sleep. A transport that wakes them through it
  // saves waking the progress thread first.
  virtual std::shared_ptr<Wakeup> callers_wakeup() { return std::make_shared<Wakeup>(); }

 protected:
  Pool outbox_;
  Pool inbox_;
};

constexpr const char* kPeerDied =
    "its process ended, or aborted the group, without closing the channel";

}  // namespace shm_tensor
