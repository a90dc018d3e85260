#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "endpoint/peers.h"

// The c10d::Work objects that the backend returns. Torch calls them with or without the GIL.
namespace shm_tensor {

using TorchWorkPtr = c10::intrusive_ptr<c10d::Work>;

// A send or receive. It is withdrawn when a wait fails, and posted again by the next wait.
//
// dist.recv() and dist.send() lose their Work with the exception. Left pending, the receive would
// swallow the next message, and a retried send would arrive twice.
class TransferWork final : public c10d::Work {
 public:
  // Starts the transfer. `endpoint` is that of `peer`, or null for a receive from any source.
  TransferWork(int rank, c10d::OpType type, std::shared_ptr<Peers> peers, Endpoint* endpoint,
               int peer, const std::vector<at::Tensor>& tensors, int tag);

  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  int sourceRank() const override;

 private:
  WorkPtr post(Receive::Place place) const;
  WorkPtr post_again(const shm_tensor::Work& withdrawn);
  WorkPtr current() const;
  void await(shm_tensor::Work& work, std::chrono::milliseconds timeout);

  const std::shared_ptr<Peers> peers_;
  Endpoint* const endpoint_;
  Withdrawals::Transfer transfer_;
  const Subject subject_;
  at::Tensor flat_;  // As with gloo and NCCL, the two ranks need not agree on the shape.
  WorkPtr work_;     // Null if the eager path has done it all.
  std::atomic<bool> is_withdrawn_{false};
  std::shared_ptr<Withdrawals::Entry> withdrawal_;  // Under the mutex.
};

// Everything that was started between startCoalescing() and endCoalescing().
class CoalescedWork final : public c10d::Work {
 public:
  CoalescedWork(int rank, std::vector<TorchWorkPtr> works)
      : Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    for (const TorchWorkPtr& work : works_) work->wait(timeout);
    return true;
  }

  bool isCompleted() override {
    return std::all_of(works_.begin(), works_.end(),
                       [](auto& work) { return work->isCompleted(); });
  }

  bool isSuccess() const override {
    return std::all_of(works_.begin(), works_.end(), [](auto& work) { return work->isSuccess(); });
  }

 private:
  std::vector<TorchWorkPtr> works_;
};

}  // namespace shm_tensor
