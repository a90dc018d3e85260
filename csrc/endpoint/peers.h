#pragma once

#include <list>
#include <memory>
#include <vector>

#include "endpoint/endpoint.h"
#include "endpoint/withdrawals.h"

namespace shm_tensor {

// A process group's endpoints by rank in the group, and its receives from any source. Thread-safe,
// and called without the GIL.
//
// Such a receive is posted on every endpoint, with one Claim that only the first message can take.
class Peers : public std::enable_shared_from_this<Peers> {
 public:
  // `ranks` are the members' global ranks, and `own` is this rank's place among them.
  Peers(std::vector<std::int64_t> ranks, int own, double seconds)
      : timeout(seconds), ranks_(std::move(ranks)), own_(own), by_rank_(ranks_.size()) {}

  void add(int rank, const std::shared_ptr<Endpoint>& endpoint);
  // Returns a rank's endpoint, or null if it has none yet. Throws if there is no such rank.
  Endpoint* find(int rank) const;

  WorkPtr receive_from_any(std::int64_t tag, const at::Tensor& out);
  // Gives the receives from any source, present and future, this error.
  void fail(const Error& error);

  // Whether a receive from any source is pending with this tag, and was posted after `work`, if
  // that is one too.
  bool has_receive_from_any(std::int64_t tag, const Work& work);

  // While a receive from any source is pending, a thread must add the ranks that begin to connect.
  // `start` starts that thread, or is null. The thread goes on while keep_watching() says so.
  void set_watcher(std::function<void()> start);
  bool keep_watching();

  std::atomic<double> timeout;
  Withdrawals withdrawals;

 private:
  class AnyReceive;
  using Lock = std::lock_guard<std::mutex>;

  bool lacks_a_peer() const;

  const std::vector<std::int64_t> ranks_;
  const int own_;
  std::vector<std::atomic<Endpoint*>> by_rank_;

  std::mutex mutex_;
  // The rank that served a receive most recently comes last, so that no sender starves.
  std::list<std::pair<int, std::shared_ptr<Endpoint>>> endpoints_;
  std::list<std::shared_ptr<AnyReceive>> pending_;
  std::optional<Error> failure_;
  Clock::time_point last_posted_;
  std::function<void()> start_watcher_;
  bool is_watched_ = false;
};

}  // namespace shm_tensor
