#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "device/gpu.h"
#include "os/region.h"
#include "transport/allocator.h"

namespace shm_tensor::cuda {

// The sender's device pool. It is our own allocation because torch's cannot be shared under
// expandable_segments. Safe for several threads.
class OwnPool : public std::enable_shared_from_this<OwnPool> {
 public:
  struct Loan {
    Ticket ticket;
    std::size_t size = 0;
    bool copied = false;
  };

  OwnPool(const GpuPtr& gpu, std::size_t pool_bytes);

  const DeviceOffer& offer() const { return offer_; }
  void accept(const DeviceAnswer& answer);

  // A block for the caller to fill on `stream`. Empty if there is no room.
  Buffer hold(std::size_t size, Stream stream);
  // Queues the copy into a block on `stream`, unless `data` is a held block. Empty without room.
  std::optional<Loan> lend(Pointer data, std::size_t size, bool verify, Stream stream);
  // The peer has queued its copy out of the slot and recorded the slot's event after it.
  void take_back(std::uint64_t slot);
  // The peer never got the ticket.
  void withdraw(std::uint64_t slot);

  std::vector<Loan> loans();
  Pointer address(const Ticket& ticket) const { return memory_.at(ticket.offset); }
  const Event& written(const Ticket& ticket) const { return written_[ticket.slot]; }

  void on_peer_death();
  // Waits for the copies that are queued on the pool. False at the deadline.
  bool drain(const Deadline& deadline, bool peer_too) const;

 private:
  struct Block {
    std::size_t size;
    bool held;
    bool lent;
  };
  struct Cooling {
    Ticket ticket;
    const Event* last_use;
  };

  std::optional<std::uint64_t> allocate(std::size_t size, Stream stream);
  void cool(std::uint64_t slot, const std::vector<Event>& last_use);
  void reclaim_finished();
  void reclaim_by_waiting(Stream stream);
  void reclaim(const Ticket& ticket);
  void free_if_unused(std::uint64_t offset);
  void wait_for_fence(Stream stream);
  void move_fence(Stream stream);

  GpuPtr gpu_;
  DeviceMemory memory_;
  DeviceOffer offer_;
  std::vector<Event> written_;
  std::vector<Event> read_;  // The peer's.
  // Free space may still be in use by queued work. Every such use comes before this event.
  Event fence_;
  bool fence_pending_ = false;

  std::mutex mutex_;
  Allocator allocator_;
  std::unordered_map<std::uint64_t, Block> blocks_;
  std::vector<std::uint64_t> free_slots_;
  std::unordered_map<std::uint64_t, Loan> loans_;
  std::deque<Cooling> cooling_;
};

}  // namespace shm_tensor::cuda
