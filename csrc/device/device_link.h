#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "channel/channel.h"
#include "device/own_pool.h"
#include "device/peer_pool.h"
#include "device/staging.h"

namespace shm_tensor {

// Carries one GPU's tensors over a channel, by CUDA IPC if possible and otherwise through the host.
//
// With IPC, a tensor takes these steps:
// 1. The sender queues a copy into its device pool, records the slot's `written` event, and sends a
//    Ticket as an ordinary message. That keeps its order among the CPU tensors of its tag.
// 2. The receiver makes its stream wait for `written`, queues a copy out of the pool, records the
//    slot's `read` event, and sends the Ticket back.
// 3. The sender reuses the block and the slot once `read` has been reached.
//
// The first send offers the pool, and the first receive answers. Until the answer comes, tensors
// are staged through the host, so a send never waits for the peer.
class DeviceLink : public std::enable_shared_from_this<DeviceLink> {
 public:
  // Tracks how much of one message's copy to the GPU has been queued.
  struct Delivery {
    Buffer payload;
    cuda::Pointer to = 0;
    std::size_t queued = 0;
    bool awaits_checksum = false;
    bool is_queued = false;
  };

  // Makes a channel that has no link yet refuse the offer of a closing peer, which can then free
  // its pool.
  static void refuse_offer_at_close(Channel& channel);
  // Creates a link. It tries IPC unless `why_no_ipc` gives a reason not to.
  static std::shared_ptr<DeviceLink> open(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu,
                                          const std::string& why_no_ipc);
  ~DeviceLink();

  // What became of a send: the number of its loan, or 0 if it is staged.
  struct Prepared {
    std::uint64_t loan = 0;
    bool found_pool_full = false;
  };
  // Queues the GPU's work for `send` behind the work on `stream`, and sets its payload. The tag and
  // descriptor must be set. A blocking send waits a moment for room in the pool.
  Prepared prepare(const std::shared_ptr<Send>& send, cuda::Pointer data, cuda::Stream stream,
                   bool is_blocking);
  // Waits until the pool has room for another tensor like that of `send`, or the peer has read it.
  void await_room(const Send& send, std::uint64_t loan, const Deadline& deadline);
  // Queues the upload of the part of a message that has arrived since the last call.
  void upload(Delivery& delivery, const Arrival& arrival, cuda::Pointer to, cuda::Stream stream);
  // Queues on `stream` the remaining copies of a finished receive. Retry it after kTimeout.
  void deliver(const Receive& receive, Delivery& delivery, cuda::Pointer to, cuda::Stream stream,
               const Deadline& deadline);
  // Whether the ticket for this slot can be delivered without making a stream wait for the peer.
  bool is_written(std::uint64_t slot);
  // Waits for what is queued on `stream`, which serves `receive`.
  void await(const Receive& receive, cuda::Stream stream, const Deadline& deadline) const;
  // Allocates device memory that can be sent without a copy. Returns null with no room or no pool.
  Buffer allocate(std::size_t size, cuda::Stream stream);

  // Returns "ipc", or "staged: " and the reason.
  std::string route();
  // Advances the handshake, and returns route() the first time that the route of our sends is
  // decided. Call it before each send.
  std::optional<std::string> newly_settled_route();

  // Stops all transfers. Call it before closing the channel, and abort the channel if this throws.
  void close(const Deadline& deadline);
  // Frees the link's memory on another thread, as soon as neither GPU uses it. Call it once the
  // channel is closed or aborted. It waits for that until the deadline at most.
  void free_memory(const Deadline& deadline);

 private:
  enum class Ipc : std::uint8_t { kUntried, kOffered, kWorking, kFailed };

  DeviceLink(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu, const std::string& why_no_ipc);

  // The caller of these holds the mutex.
  bool is_ending() const { return is_leaving_ || peer_is_leaving_ || is_releasing_; }
  void offer_pool();
  void read_answer();
  void answer_offer();
  void give_up_ipc(const std::string& why);
  std::string describe_route() const;
  void collect_returns();
  std::uint64_t lend(const std::shared_ptr<Send>& send, cuda::Pointer data, cuda::Stream stream);
  cuda::Staging& staging();
  void stage(Send& send, cuda::Pointer data, const cuda::Event& produced);
  bool peer_may_import();
  bool gpus_are_done();
  void start_releasing_pools();

  // The caller of these does not hold it.
  bool copy_from_peer(const Receive& receive, const Ticket& ticket, Delivery& delivery,
                      cuda::Pointer to, cuda::Stream stream, const Deadline& deadline);
  Error gpu_timeout(const Receive& receive, const Deadline& deadline) const;
  void handle_control();
  bool stop_tickets(const Deadline& deadline);
  void resend_loans(const Deadline& deadline);
  void drain(const Deadline& deadline);
  void release_pools();

  const std::shared_ptr<Channel> channel_;
  const std::shared_ptr<Socket> lifeline_;  // Null unless the peer is on this host.
  const cuda::GpuPtr gpu_;
  const std::string forbids_ipc_;
  std::atomic<bool> route_is_settled_{false};
  std::atomic<bool> is_released_{false};
  cuda::AsyncDeleter imports_;
  cuda::AsyncDeleter memory_;

  std::mutex mutex_;
  Ipc ipc_ = Ipc::kUntried;  // The state of our own pool, for sending.
  std::string why_staged_;
  std::shared_ptr<cuda::OwnPool> own_;
  std::shared_ptr<Send> offer_;
  std::vector<std::pair<std::shared_ptr<Send>, Ticket>> unsent_tickets_;
  std::shared_ptr<cuda::PeerPool> peers_;
  std::shared_ptr<cuda::Staging> staging_;
  bool answered_ = false;
  bool is_leaving_ = false;
  bool peer_is_leaving_ = false;
  bool is_releasing_ = false;
  bool has_received_by_ipc_ = false;  // Set as `peers_` is freed.
  bool closed_ = false;
};

}  // namespace shm_tensor
