#pragma once

#include <mutex>
#include <stdexcept>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "endpoint/tensors.h"
#include "os/finally.h"
#include "transport/relay/carrier.h"

namespace shm_tensor {

// Carries a relay's bytes over a two-rank gloo group. It needs no GIL.
class GlooCarrier final : public Carrier {
 public:
  GlooCarrier(c10d::Backend& group, int peer) : group_(group), peer_(peer) {}

  Wait send(Buffer bytes, std::size_t size, int tag) override {
    std::vector<at::Tensor> tensors = as_tensors(std::move(bytes), size);
    return [this, work = group_.send(tensors, peer_, tag)](std::chrono::milliseconds limit) {
      await_send(*work, limit);
    };
  }

  Wait receive(Buffer bytes, std::size_t size, int tag) override {
    std::vector<at::Tensor> tensors = as_tensors(std::move(bytes), size);
    return [work = group_.recv(tensors, peer_, tag)](std::chrono::milliseconds limit) {
      work->wait(limit);
    };
  }

  void abort_sends() override {
    const std::lock_guard lock(mutex_);
    is_aborted_ = true;
    if (awaited_send_ != nullptr) awaited_send_->abort();
  }

 private:
  static std::vector<at::Tensor> as_tensors(Buffer bytes, std::size_t size) {
    return {wrap(std::move(bytes), describe(at::kByte, static_cast<std::int64_t>(size)))};
  }

  void await_send(c10d::Work& work, std::chrono::milliseconds limit) {
    const Finally forget{[this] { set_awaited_send(nullptr); }};
    if (!set_awaited_send(&work) || !work.wait(limit)) {
      throw std::runtime_error("the send was aborted");
    }
  }

  // Returns false once sends have been aborted.
  bool set_awaited_send(c10d::Work* work) {
    const std::lock_guard lock(mutex_);
    awaited_send_ = work;
    return !is_aborted_;
  }

  c10d::Backend& group_;
  int peer_;
  std::mutex mutex_;
  c10d::Work* awaited_send_ = nullptr;
  bool is_aborted_ = false;
};

}  // namespace shm_tensor
