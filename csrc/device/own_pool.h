#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "device/async_deleter.h"
#include "device/gpu.h"
#include "os/region.h"
#include "transport/allocator.h"

namespace shm_tensor::cuda {

// The sender's device pool. Thread-safe.
//
// It is our own allocation, because torch's memory cannot be shared under expandable_segments.
//
// A block is reused only after the peer's read of it has finished, and no stream is made to wait
// for that. The read may be queued behind a collective, which would in turn wait for that stream.
class OwnPool : public std::enable_shared_from_this<OwnPool> {
 public:
  // A block that the peer may read, until its ticket comes back.
  struct Loan {
    Ticket ticket;
    std::size_t size = 0;
    bool copied = false;
    std::uint64_t number = 0;  // Its place among all loans, from 1.
  };

  OwnPool(const GpuPtr& gpu, std::size_t pool_bytes);

  const DeviceOffer& offer() const { return offer_; }
  Pointer pattern_address() const;
  void accept(const DeviceAnswer& answer, AsyncDeleter& imports);

  // Allocates a block for the caller to fill on `stream`. Returns null if there is no room.
  Buffer hold(std::size_t size, Stream stream);
  // Lends a block with these bytes to the peer. It queues their copy on `stream`, unless `data` is
  // a held block that `may_hand_over`. Returns nothing if no block or slot is free.
  std::optional<Loan> lend(Pointer data, std::size_t size, bool may_hand_over, bool verify,
                           Stream stream);
  // Whether `size` bytes could be lent now, or as many loans have been freed as `loan` says.
  bool has_room_or_freed(std::size_t size, std::uint64_t loan);
  // Whether a block will be free as soon as the queued GPU work is done.
  bool has_pending_frees();
  // Ends a loan whose ticket came back: the peer has queued its copy, and recorded `read` after it.
  void on_returned(std::uint64_t slot);
  // Ends a loan whose ticket never reached the peer.
  void withdraw(std::uint64_t slot);

  std::vector<Loan> loans();
  Pointer address(const Ticket& ticket) const { return memory_.at(ticket.offset); }
  const Event& written(const Ticket& ticket) const { return written_[ticket.slot]; }

  bool is_written() const { return all_reached(written_); }
  bool is_read();
  // Closes the peer's events. After this, nothing may be held or lent.
  void close_imports();

 private:
  struct Block {
    std::size_t size;
    bool held;
    bool lent;
  };
  // A block whose loan has ended. It is free once the last GPU copy that uses it has finished.
  struct PendingFree {
    Ticket ticket;
    bool was_received;
  };

  std::optional<std::uint64_t> allocate(std::size_t size, Stream stream);
  void end_loan(std::uint64_t slot, bool was_received);
  const Event& last_use(const PendingFree& pending) const;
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
  std::shared_ptr<std::vector<Event>> read_;  // Imported from the peer.
  // Follows all queued work on dropped blocks. A stream waits for it before it reuses free space.
  Event fence_;
  bool fence_pending_ = false;

  std::mutex mutex_;
  Allocator allocator_;
  std::unordered_map<std::uint64_t, Block> blocks_;
  std::vector<std::uint64_t> free_slots_;
  std::uint64_t loans_made_ = 0;
  std::unordered_map<std::uint64_t, Loan> loans_;
  std::deque<PendingFree> pending_frees_;
  std::deque<std::pair<std::uint64_t, Stream>> dropped_;
};

}  // namespace shm_tensor::cuda
