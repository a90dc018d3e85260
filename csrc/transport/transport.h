#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "os/deadline.h"
#include "os/region.h"
#include "os/wakeup.h"
#include "wire/frame.h"

namespace shm_tensor {

// One direction's memory: `pool_bytes` for whole messages, then the staging area.
struct Pool {
  Buffer bytes;
  std::size_t pool_bytes = 0;
  std::shared_ptr<Region> region;  // That holds `bytes`, unless they are on the heap.

  // The pool fills the region from `offset` on.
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

// What should end a sleep.
enum class Interest : std::uint32_t {
  kNothing,
  kUrgentFrames,
  kEverything,
  kWakeCallers,  // Everything too, but a transport that can wakes callers_wakeup() instead.
};

// Carries frames in order, and makes what was written to our outbox appear at the same offset in
// the peer's inbox. It knows nothing of messages. One thread at a time calls it, except that
// sleep() and wake() may overlap anything.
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
  // False if frames come by way of other threads, which need the core more than a waiter does.
  virtual bool worth_spinning() const { return true; }
  // Whether the peer last ran on the core that we are on, where spinning would only delay it.
  virtual bool peer_needs_this_core() const { return false; }
  // How much to write before telling the peer, so that its work overlaps ours.
  virtual std::size_t chunk_bytes() const = 0;

  // Sends the frame after its payload. False if the peer must read some first.
  virtual bool post(const Frame& frame, bool urgent) = 0;
  virtual bool poll(Frame& frame) = 0;
  // For the short way, which only a transport that shares memory is asked for: whether so many
  // frames can be posted, whether one would wake the peer, and the kind that poll() would give.
  virtual bool has_room(std::size_t /*frames*/) const { return false; }
  virtual bool peer_is_asleep() const { return true; }
  virtual FrameKind next_kind() const { return {}; }
  // How many posted frames would reach the peer even if this process died now.
  virtual std::uint64_t delivered() const = 0;
  // Why the peer is gone. Whatever it delivered can still be polled.
  virtual std::optional<std::string> loss() const = 0;

  // Asks for one wake-up. What happened before the call wakes nobody, so poll afterwards.
  virtual void arm(Interest interest) = 0;
  // Ends on what was armed, on wake(), when the peer is lost, or for no reason.
  virtual void sleep(Clock::duration limit) = 0;
  virtual void wake() = 0;
  // What a channel's callers sleep on. Waking them directly saves a second wake-up.
  virtual std::shared_ptr<Wakeup> callers_wakeup() { return std::make_shared<Wakeup>(); }

 protected:
  Pool outbox_;
  Pool inbox_;
};

constexpr const char* kPeerDied =
    "its process ended, or aborted the group, without closing the channel";

}  // namespace shm_tensor
