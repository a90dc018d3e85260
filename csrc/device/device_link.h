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
class DeviceLink : public std::enable_shared_from_this<DeviceLink> {
 public:
  // How far the copy of one staged message to the GPU has been queued.
  struct Upload {
    Buffer payload;
    cuda::Pointer to = 0;
    std::size_t queued = 0;
  };

  // `why_no_ipc` is empty if IPC should be tried.
  static std::shared_ptr<DeviceLink> open(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu,
                                          const std::string& why_no_ipc);

  // Completes `send`, whose tag and descriptor are set, to follow the work queued on `stream`.
  void prepare(const std::shared_ptr<Send>& send, cuda::Pointer data, cuda::Stream stream);
  // Queues the copy of the part of a staged message that has come.
  void upload(Upload& upload, const Arrival& arrival, cuda::Pointer to, cuda::Stream stream);
  // Queues on `stream` whatever is left to do for a finished receive.
  void deliver(const Receive& receive, Upload& upload, cuda::Pointer to, cuda::Stream stream,
               const Deadline& deadline);
  // Device memory that is sent without a copy. Empty if there is no room or no pool.
  Buffer allocate(std::size_t size, cuda::Stream stream);

  // "ipc", or "staged: " and why.
  std::string route();
  // Call it before closing the channel, and abort that if this throws. Freeing waits for the whole
  // GPU with no deadline, so a caller in a hurry leaves the memory to the end of the process.
  void close(const Deadline& deadline, bool free_memory);
  ~DeviceLink();

 private:
  enum class Ipc : std::uint8_t { kUntried, kOffered, kWorking, kFailed };

  DeviceLink(std::shared_ptr<Channel> channel, cuda::GpuPtr gpu, const std::string& why_no_ipc);

  void attend();
  void offer_pool();
  void read_answer();
  void answer_offer();
  void collect_returns();
  void give_up_ipc(const std::string& why);
  cuda::Staging& staging();
  void stage(Send& send, cuda::Pointer data, std::shared_ptr<const cuda::Event> ready);
  bool copy_from_peer(const Receive& receive, const Ticket& ticket, cuda::Pointer to,
                      cuda::Stream stream, const Deadline& deadline);
  void rescue_loans(const Deadline& deadline);

  template <typename Record>
  void tell(std::int64_t tag, const Record& record);
  template <typename Record>
  std::optional<Record> hear(std::int64_t tag);

  const std::shared_ptr<Channel> channel_;
  const cuda::GpuPtr gpu_;
  const std::string forbids_ipc_;

  std::mutex mutex_;
  Ipc ipc_ = Ipc::kUntried;  // For what we send.
  std::string why_staged_;
  std::shared_ptr<cuda::OwnPool> own_;
  std::vector<std::shared_ptr<Send>> unsent_tickets_;
  std::shared_ptr<cuda::PeerPool> peers_;
  bool answered_ = false;
  bool peer_is_leaving_ = false;
  std::shared_ptr<cuda::Staging> staging_;
  std::atomic<bool> closing_{false};
  bool closed_ = false;
};

}  // namespace shm_tensor
