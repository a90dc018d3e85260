#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "device/disposal.h"
#include "device/gpu.h"
#include "os/region.h"
#include "transport/allocator.h"

namespace shm_tensor::cuda {

// The sender's device pool. It is our own allocation because torch's cannot be shared under
// expandable_segments. Safe for several threads.
//
// No stream is made to wait for a block. The peer's copy out of it may be queued behind a
// collective, which would then wait for that stream.
class OwnPool : public std::enable_shared_from_this<OwnPool> {
 public:
  struct Loan {
    Ticket ticket;
    std::size_t size = 0;
    bool copied = false;
  };

  OwnPool(const GpuPtr& gpu, std::size_t pool_bytes);

  const DeviceOffer& offer() const { return offer_; }
  Pointer pattern_address() const;
  void accept(const DeviceAnswer& answer, Disposal& imports);

  // A block for the caller to fill on `stream`. Empty if there is no room.
  Buffer hold(std::size_t size, Stream stream);
  // Queues the copy into a block on `stream`, unless `data` is a held block. Empty without room.
  std::optional<Loan> lend(Pointer data, std::size_t size, bool verify, Stream stream);
  // Whether a block will come free as soon as a GPU has done what is queued.
  bool is_cooling();
  // The peer has queued its copy out of the slot and recorded the slot's event after it.
  void take_back(std::uint64_t slot);
  // The peer never got the ticket.
  void withdraw(std::uint64_t slot);

  std::vector<Loan> loans();
  Pointer address(const Ticket& ticket) const { return memory_.at(ticket.offset); }
  const Event& written(const Ticket& ticket) const { return written_[ticket.slot]; }

  bool is_written() const { return all_reached(written_); }
  bool is_read();
  // After this, nothing may be held or lent.
  void close_imports();

 private:
  struct Block {
    std::size_t size;
    bool held;
    bool lent;
  };
  struct Cooling {
    Ticket ticket;
    bool was_received;
  };

  std::optional<std::uint64_t> allocate(std::size_t size, Stream stream);
  void cool(std::uint64_t slot, bool was_received);
  const Event& last_use(const Cooling& cooling) const;
  void reclaim_dropped();
  void reclaim_finished();
  void reclaim(const Ticket& ticket);
  void free_if_unused(std::uint64_t offset);
  void wait_for_fence(Stream stream);
  void move_fence(Stream stream);

  GpuPtr gpu_;
  DeviceMemory memory_;
  DeviceOffer offer_;
  std::vector<Event> written_;
  std::shared_ptr<std::vector<Event>> read_;  // The peer's.
  // Free space may still be in use by queued work. Every such use comes before this event.
  Event fence_;
  bool fence_pending_ = false;

  std::mutex mutex_;
  Allocator allocator_;
  std::unordered_map<std::uint64_t, Block> blocks_;
  std::vector<std::uint64_t> free_slots_;
  std::unordered_map<std::uint64_t, Loan> loans_;
  std::deque<Cooling> cooling_;
  std::deque<std::pair<std::uint64_t, Stream>> dropped_;
};

}  // namespace shm_tensor::cuda
