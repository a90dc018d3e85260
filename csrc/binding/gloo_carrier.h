#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "binding/tensors.h"
#include "transport/relay/carrier.h"

namespace shm_tensor::binding {

// Carries a relay's bytes over a two-rank gloo group. It needs no GIL.
class GlooCarrier final : public Carrier {
 public:
  GlooCarrier(c10d::Backend& group, int peer) : group_(group), peer_(peer) {}

  Wait send(Buffer bytes, std::size_t size, int tag) override {
    std::vector<at::Tensor> tensors = as_tensors(std::move(bytes), size);
    return waiter(group_.send(tensors, peer_, tag));
  }

  Wait receive(Buffer bytes, std::size_t size, int tag) override {
    std::vector<at::Tensor> tensors = as_tensors(std::move(bytes), size);
    return waiter(group_.recv(tensors, peer_, tag));
  }

 private:
  static std::vector<at::Tensor> as_tensors(Buffer bytes, std::size_t size) {
    return {wrap(std::move(bytes), describe(at::kByte, static_cast<std::int64_t>(size)))};
  }

  static Wait waiter(c10::intrusive_ptr<c10d::Work> work) {
    return [work = std::move(work)](std::chrono::milliseconds limit) { work->wait(limit); };
  }

  c10d::Backend& group_;
  int peer_;
};

}  // namespace shm_tensor::binding
