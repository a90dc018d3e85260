#pragma once

#include <optional>

#include "c10d/forwarding_backend.h"
#include "c10d/work.h"

namespace shm_tensor {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

// What the backend leaves to a Group of the Python package, which has methods of the same names.
class Group {
 public:
  virtual ~Group() = default;
  // Calls a method with no result. `argument` is a rank, or milliseconds, if it takes one.
  virtual void call(const char* method, std::optional<std::int64_t> argument = std::nullopt) = 0;
  // Calls split() or merge(). Returns the new group's backend, or null on a rank outside it.
  virtual BackendPtr derive(const char* method, const StorePtr& store,
                            std::chrono::milliseconds timeout, const BackendPtr& nccl,
                            const std::vector<int>& numbers) = 0;
};

// Older torch lacks some of the methods below, which therefore cannot say `override`.
#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Winconsistent-missing-override"
#endif

// The backend "shm_tensor". Sends and receives go to endpoints, and the rest to gloo or NCCL.
//
// None of that holds the GIL: gloo's and NCCL's threads need it to free a tensor, while they hold a
// lock that a collective waits for.
class ShmTensorBackend final : public ForwardingBackend {
 public:
  using OptionsPtr = c10::intrusive_ptr<Options>;

  ShmTensorBackend(BackendPtr gloo, BackendPtr nccl, std::shared_ptr<Peers> peers,
                   std::unique_ptr<Group> group)
      : ForwardingBackend(std::move(gloo), std::move(nccl)),
        peers_(std::move(peers)),
        group_(std::move(group)) {
    peers_->set_watcher([this] { group_->call("watch"); });
  }

  ~ShmTensorBackend() override {
    interpreter::without_gil([this] { peers_->set_watcher(nullptr); });
    group_.reset();
    interpreter::without_gil([this] {
      cpu_.reset();
      cuda_.reset();
    });
  }

  const std::string getBackendName() const override { return "shm_tensor"; }
  Group& group() const { return *group_; }

  TorchWorkPtr send(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    return transfer(c10d::OpType::SEND, tensors, peer, tag);
  }

  TorchWorkPtr recv(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    return transfer(c10d::OpType::RECV, tensors, peer, tag);
  }

  TorchWorkPtr recvAnysource(std::vector<at::Tensor>& tensors, int tag) override {
    return transfer(c10d::OpType::RECVANYSOURCE, tensors, -1, tag);
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override {
    cpu_->monitoredBarrier(options, wait_all_ranks);
  }

  void startCoalescing() override {
    if (cuda_) cuda_->startCoalescing();
    coalesced_.emplace();
  }

  TorchWorkPtr endCoalescing() override {
    auto works = std::exchange(coalesced_, {}).value_or(std::vector<TorchWorkPtr>());
    if (TorchWorkPtr collectives = cuda_ ? cuda_->endCoalescing() : TorchWorkPtr()) {
      if (works.empty()) return collectives;
      works.push_back(std::move(collectives));
    }
    return c10::make_intrusive<CoalescedWork>(rank_, std::move(works));
  }

  void eagerConnectSingleDevice(at::Device device) override {
    if (!cuda_) return;
    cuda_->setBoundDeviceId(device);
    cuda_->eagerConnectSingleDevice(device);
  }

  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override {
    auto copy = hook;
    route().registerOnCompletionHook(std::move(copy));
    onCompletionHook_ = std::move(hook);  // For hasHooks(), which is not virtual.
  }

  // NOLINTBEGIN(modernize-use-override)
  void setTimeout(std::chrono::milliseconds timeout) {
    group_->call("set_timeout", timeout.count());
  }
  void shutdown() { group_->call("shutdown"); }
  void abort() { group_->call("abort"); }

  BackendPtr split(const StorePtr& store, const std::vector<int>& ranks,
                   const OptionsPtr& options) {
    const auto of_nccl = [&](auto& nccl) -> decltype(nccl.split(store, ranks, options)) {
      return nccl.split(store, ranks, options);
    };
    return derive(of_nccl, "split", store, options, ranks);
  }

  BackendPtr merge(const StorePtr& store, const OptionsPtr& options, const int& rank,
                   const int& size) {
    const auto of_nccl = [&](auto& nccl) -> decltype(nccl.merge(store, options, rank, size)) {
      return nccl.merge(store, options, rank, size);
    };
    return derive(of_nccl, "merge", store, options, {rank, size});
  }
  // NOLINTEND(modernize-use-override)

 private:
  TorchWorkPtr transfer(c10d::OpType type, const std::vector<at::Tensor>& tensors, int peer,
                        int tag) {
    TORCH_CHECK(tensors.size() == 1, "shm_tensor sends and receives one tensor at a time");
    if (tag < 0) throw Error(Fault::kInvalid, "tag must be 0 or more, not " + std::to_string(tag));
    const bool has_peer = type != c10d::OpType::RECVANYSOURCE;
    if (has_peer && peers_->find(peer) == nullptr) group_->call("open", peer);
    TorchWorkPtr work = c10::make_intrusive<TransferWork>(
        rank_, type, peers_, has_peer ? peers_->find(peer) : nullptr, peer, tensors, tag);
    if (coalesced_) coalesced_->push_back(work);
    return work;
  }

  // Returns the backend of a group that is split or merged from this one, or null on a rank outside
  // that group.
  template <typename OfNccl>
  BackendPtr derive(const OfNccl& of_nccl, const char* method, const StorePtr& store,
                    const OptionsPtr& options, const std::vector<int>& numbers) {
    // Torch 2.13 calls this once for each device. A second rendezvous would find the first's keys.
    if (derived_store_.lock() == store) return derived_.lock();
    BackendPtr backend;
    if constexpr (std::is_invocable_v<OfNccl, c10d::Backend&>) {
      const BackendPtr nccl = cuda_ ? of_nccl(*cuda_) : BackendPtr();
      backend = group_->derive(method, store, options->timeout, nccl, numbers);
    }
    derived_store_ = store;
    derived_ = backend;
    return backend;
  }

  const std::shared_ptr<Peers> peers_;
  std::unique_ptr<Group> group_;
  c10::weak_intrusive_ptr<c10d::Store> derived_store_{StorePtr()};
  c10::weak_intrusive_ptr<c10d::Backend> derived_{BackendPtr()};
  std::optional<std::vector<TorchWorkPtr>> coalesced_;
};

#ifdef __clang__
#pragma clang diagnostic pop
#endif

}  // namespace shm_tensor
