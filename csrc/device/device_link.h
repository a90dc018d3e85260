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

// Carries one GPU's tensors over a channel. Through CUDA IPC only a ticket takes the channel;
// otherwise the bytes do. Either way they keep their place among the CPU tensors of their tag.
//
// The first send offers the pool and the first receive answers. Until the answer comes tensors are
// staged, so that a send never waits for the peer.
class DeviceLink {
 public:
  // How much of one message's way to the GPU has been queued.
  struct Delivery {
    Buffer payload;
    cuda::Pointer to = 0;
    std::size_t queued = 0;
    bool awaits_checksum = false;
    bool is_queued = false;
  };

  // For a channel that has no link yet: tells a peer that closes that its pool was never opened.
  static void stand_by(Channel& channel);
  // `why_no_ipc` is empty if IPC should be tried.
  static std::shared_ptr<DeviceLink> open(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu,
                                          const std::string& why_no_ipc);
  ~DeviceLink();

  // Queues all the GPU's work for `send`, whose tag and descriptor are set, after that on `stream`.
  // A blocking send waits a moment for room in the pool.
  void prepare(const std::shared_ptr<Send>& send, cuda::Pointer data, cuda::Stream stream,
               bool is_blocking);
  // Queues the copy of the part of a message's bytes that has come.
  void upload(Delivery& delivery, const Arrival& arrival, cuda::Pointer to, cuda::Stream stream);
  // Queues on `stream` whatever is left to do for a finished receive. After kTimeout, call it
  // again.
  void deliver(const Receive& receive, Delivery& delivery, cuda::Pointer to, cuda::Stream stream,
               const Deadline& deadline);
  // Whether the ticket for this slot can be delivered without making a stream wait for the peer.
  bool is_written(std::uint64_t slot);
  // Waits for what is queued on `stream`, which serves `receive`.
  void await(const Receive& receive, cuda::Stream stream, const Deadline& deadline) const;
  // Device memory that is sent without a copy. Empty if there is no room or no pool.
  Buffer allocate(std::size_t size, cuda::Stream stream);

  // "ipc", or "staged: " and why.
  std::string route();
  // Call it before a send. Gives the route once, when that of what we send has been settled.
  std::optional<std::string> newly_settled_route();

  // Call it before closing the channel, and abort that if this throws. Without `frees_memory`, the
  // memory is left to the end of the process.
  void close(const Deadline& deadline, bool frees_memory);

 private:
  enum class Ipc : std::uint8_t { kUntried, kOffered, kWorking, kFailed };

  DeviceLink(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu, const std::string& why_no_ipc);

  // All of these need the mutex.
  bool is_ending() const { return is_leaving_ || peer_is_leaving_; }
  void offer_pool();
  void read_answer();
  void answer_offer();
  void give_up_ipc(const std::string& why);
  std::string describe_route() const;
  void collect_returns();
  bool lend(const std::shared_ptr<Send>& send, cuda::Pointer data, cuda::Stream stream);
  cuda::Staging& staging();
  void stage(Send& send, cuda::Pointer data, const cuda::Event& produced);
  bool peer_may_import();
  bool gpus_are_done();
  void close_imports();

  // These take it.
  bool copy_from_peer(const Receive& receive, const Ticket& ticket, Delivery& delivery,
                      cuda::Pointer to, cuda::Stream stream, const Deadline& deadline);
  Error gpu_timeout(const Receive& receive, const Deadline& deadline) const;
  void attend();
  bool stop_tickets(const Deadline& deadline);
  void rescue_loans(const Deadline& deadline);
  void drain(const Deadline& deadline);
  void free_memory(bool peer_has_stopped, const Deadline& deadline);

  const std::shared_ptr<Channel> channel_;
  const cuda::GpuPtr gpu_;
  const std::string forbids_ipc_;
  std::atomic<bool> route_is_settled_{false};
  cuda::Disposal imports_;
  cuda::Disposal memory_;

  std::mutex mutex_;
  Ipc ipc_ = Ipc::kUntried;  // For what we send.
  std::string why_staged_;
  std::shared_ptr<cuda::OwnPool> own_;
  std::shared_ptr<Send> offer_;
  std::vector<std::pair<std::shared_ptr<Send>, Ticket>> unsent_tickets_;
  std::shared_ptr<cuda::PeerPool> peers_;
  std::shared_ptr<cuda::Staging> staging_;
  bool answered_ = false;
  bool is_leaving_ = false;
  bool peer_is_leaving_ = false;
  bool imports_closed_ = false;
  bool peers_imports_closed_ = false;
  bool closed_ = false;
};

}  // namespace shm_tensor
