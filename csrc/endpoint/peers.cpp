#include "endpoint/peers.h"

namespace shm_tensor {

class Peers::AnyReceive final : public Work {
 public:
  AnyReceive(Peers& peers, std::int64_t tag, const at::Tensor& out)
      : peers_(peers), subject_{tag}, out_(out) {
    if (!out.is_cuda()) return;
    refuse_capture();
    origin_.emplace(TorchGpu(out.device())).record();
  }

  // Posts it on one more endpoint. The caller holds the mutex.
  void post_on(int rank, Endpoint& endpoint) {
    WorkPtr& part = parts_[rank];
    if (endpoint.is_open()) part = endpoint.irecv(subject_, out_, {{}, claim, origin_});
  }

  at::Tensor wait(const Deadline& deadline) override {
    await_source(deadline);
    return narrow()->wait(deadline);
  }

  bool is_completed() override {
    if (source() >= 0) return narrow()->is_completed();
    throw_if_hopeless();
    return false;
  }

  bool withdraw() override {
    claim->withdraw();
    const WorkPtr served = narrow();
    return !served || served->withdraw();
  }

  bool settle() override { return narrow()->settle(); }

  int source() const override {
    const auto found = std::find(peers_.ranks_.begin(), peers_.ranks_.end(), claim->source());
    return found == peers_.ranks_.end() ? -1 : static_cast<int>(found - peers_.ranks_.begin());
  }

  // Withdraws a receive whose claim is closed from all endpoints but the one that served it.
  // Returns that one's part.
  WorkPtr narrow() {
    const Lock lock(peers_.mutex_);
    const int served = source();
    if (entry) {
      auto& endpoints = peers_.endpoints_;
      const auto found = std::find_if(endpoints.begin(), endpoints.end(),
                                      [&](const auto& one) { return one.first == served; });
      if (found != endpoints.end()) endpoints.splice(endpoints.end(), endpoints, found);
      for (auto& [rank, part] : parts_) {
        if (part && rank != served) std::exchange(part, nullptr)->withdraw();
      }
      peers_.pending_.erase(*std::exchange(entry, std::nullopt));
    }
    return served < 0 ? nullptr : parts_[served];
  }

  std::int64_t tag() const { return subject_.tag; }

  const std::shared_ptr<Claim> claim = std::make_shared<Claim>();
  std::optional<std::list<std::shared_ptr<AnyReceive>>::iterator> entry;  // While it is pending.

 private:
  std::map<int, WorkPtr> parts() const {
    const Lock lock(peers_.mutex_);
    if (peers_.failure_) throw Error(*peers_.failure_);
    return parts_;
  }

  Error explain(const Error& cause) const {
    return cause.after("rank " + std::to_string(peers_.ranks_[peers_.own_]) +
                       ", receiving from any rank with " + subject_.text() + ": ");
  }

  void await_source(const Deadline& deadline) const {
    constexpr double kPollSeconds = 0.1;
    const Descriptor tensor = describe(out_);
    const ProfiledRange range("wait_recv", ProfiledRange::kAnyPeer, subject_, &tensor);
    while (!claim->await(deadline.within(kPollSeconds))) {
      throw_if_hopeless();
      if (!deadline.expired()) continue;
      for (const auto& [rank, part] : parts()) {
        try {
          if (part) part->wait(Deadline(0));
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has recorded the timeout.
        }
      }
      throw explain(
          timeout_error(deadline, {Fault::kTimeout, "no rank has sent with this tag",
                                   "Check that one gets to its send, or pass a longer timeout"}));
    }
  }

  void throw_if_hopeless() const {
    std::size_t lost = 0;
    for (const auto& [rank, part] : parts()) {
      try {
        if (part) part->is_completed();
        lost += !part && rank != peers_.own_ ? 1 : 0;
      } catch (const Error&) {
        lost += rank != peers_.own_ ? 1 : 0;
      }
    }
    if (lost == 0 || lost + 1 < peers_.ranks_.size() || !claim->is_open()) return;
    throw explain({Fault::kPeerLost, "every other rank is gone or has closed the group",
                   "Look for the cause in their logs"});
  }

  Peers& peers_;
  const Subject subject_;
  const at::Tensor out_;
  std::optional<Origin> origin_;
  std::map<int, WorkPtr> parts_;  // By rank. Null where the endpoint is closed.
};

void Peers::add(int rank, const std::shared_ptr<Endpoint>& endpoint) {
  const Lock lock(mutex_);
  endpoints_.emplace_back(rank, endpoint);
  for (const auto& receive : pending_) receive->post_on(rank, *endpoint);
  by_rank_.at(rank) = endpoint.get();
}

Endpoint* Peers::find(int rank) const {
  if (static_cast<std::size_t>(rank) < ranks_.size()) return by_rank_[rank];
  throw Error(Fault::kInvalid, "there is no rank " + std::to_string(rank) + " in a group of " +
                                   std::to_string(ranks_.size()));
}

WorkPtr Peers::receive_from_any(std::int64_t tag, const at::Tensor& out) {
  const auto receive = std::make_shared<AnyReceive>(*this, tag, out);
  const Lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  if (!is_watched_ && start_watcher_ && lacks_a_peer()) {
    start_watcher_();
    is_watched_ = true;
  }
  for (const auto& [rank, endpoint] : endpoints_) receive->post_on(rank, *endpoint);
  receive->entry = pending_.insert(pending_.end(), receive);
  last_posted_ = Clock::now();
  // If the caller drops it early, the janitor lets go of it once it is served.
  return {
      receive.get(), [self = shared_from_this(), receive](Work*) {
        if (receive.use_count() == 1) return;
        const auto narrow = [peers = std::weak_ptr(self),
                             weak = std::weak_ptr(receive)]() -> Condition {
          const auto alive = peers.lock();
          if (const auto dropped = weak.lock(); alive && dropped) dropped->narrow();
          return nullptr;
        };
        janitor::watch({[claim = receive->claim] { return claim->is_taken(); }, receive, narrow});
      }};
}

bool Peers::has_receive_from_any(std::int64_t tag, const Work& work) {
  const Lock lock(mutex_);
  for (auto one = pending_.rbegin(); one != pending_.rend() && one->get() != &work; ++one) {
    if ((*one)->tag() == tag && (*one)->claim->is_open()) return true;
  }
  return false;
}

void Peers::fail(const Error& error) {
  const Lock lock(mutex_);
  if (!failure_) failure_ = error;
}

bool Peers::lacks_a_peer() const {
  return endpoints_.size() + (by_rank_[own_] == nullptr ? 1 : 0) < ranks_.size();
}

void Peers::set_watcher(std::function<void()> start) {
  const Lock lock(mutex_);
  start_watcher_ = std::move(start);
}

bool Peers::keep_watching() {
  const Lock lock(mutex_);
  const bool is_in_use = !pending_.empty() || Clock::now() - last_posted_ < std::chrono::seconds(1);
  return is_watched_ = is_in_use && lacks_a_peer() && !failure_;
}

}  // namespace shm_tensor
