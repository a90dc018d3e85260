#pragma once

#include <memory>

#include "endpoint/unpacker.h"

namespace shm_tensor {

// One receive, from its posting until the caller has its tensor. Thread-safe.
//
// It has two phases. The channel first receives the message's bytes or ticket. Delivery then turns
// those into the result, which for a GPU means queueing copies. wait() delivers, and so does the
// janitor for the receives in BackgroundReceives.
class Receiving {
 public:
  Receiving(Endpoint& endpoint, std::shared_ptr<Receive> receive, const at::Tensor& out);

  void start(std::optional<Origin> origin);
  // Posts the receive and waits for it. If that fails, it has taken no message.
  std::exception_ptr run(const Deadline& deadline);
  // Delivers a receive that has finished. If that fails, the message is given back.
  void deliver_or_give_back(const Deadline& deadline);
  void wait(const Deadline& deadline);
  bool is_completed();
  bool withdraw();
  // Whether dropping the Work leaves anything to do.
  bool is_unfinished() const;

  // Delivers a finished receive. Returns null, or the condition for trying again. With no deadline,
  // neither the host nor any stream waits.
  Condition deliver_in_background(const Deadline* deadline, bool is_dropped);

  // Opens a profiler range, with the tensor's size if that is known. If not, a second range gives
  // the size at delivery.
  ProfiledRange profile(const char* action);

  const std::shared_ptr<Receive> operation;
  const std::uint64_t number;  // Its place in the order of posting.
  const bool is_for_gpu;
  at::Tensor result;  // Without `out`, once it is delivered.

 private:
  enum class State : std::uint8_t { kPending, kDelivered, kFailed, kGivenBack };
  // Who may use the members below: a thread that is in wait(), or one that delivers, in a moment or
  // perhaps after waiting for a GPU.
  enum class Owner : std::uint8_t { kNobody, kWaiter, kBriefDelivery, kLongDelivery };
  class Turn;

  bool is_settled() const {
    return state_ != State::kPending || (operation->done && operation->error);
  }
  bool is_refused_in_silence() const {
    return operation->done && operation->is_unfit && !has_told_of_refusal_;
  }
  std::exception_ptr await(const Deadline& deadline, bool posts);
  void deliver_to_caller(const Deadline& deadline);
  void deliver(const Deadline& deadline, bool is_awaited);
  bool give_back();
  void upload_early(const Descriptor& descriptor, const Arrival& arrival);

  Endpoint& endpoint_;
  std::atomic<bool> has_told_of_refusal_{false};
  std::atomic<State> state_{State::kPending};
  std::atomic<Owner> owner_{Owner::kNobody};
  std::atomic<bool> is_followed_{false};
  std::atomic<bool> is_size_profiled_{false};
  // These stay as they are once the state is no longer pending.
  Destination out_;
  Unpacker unpacker_;
  std::unique_ptr<SideCopy> side_;
  StartingStream stream_;  // The stream of a delivery without a side copy.
  std::optional<Error> failure_;
};

}  // namespace shm_tensor
