#include "endpoint/receiving.h"

namespace shm_tensor {
namespace {

constexpr double kMomentSeconds = 0.001;
constexpr std::int64_t kNoTag = -1;

Deadline moment() { return Deadline(kMomentSeconds); }
bool soon() { return true; }

}  // namespace

// Makes this thread the owner for a scope, if it can.
//
// It waits for a long delivery until `deadline`, which may be null, and then for a brief one in any
// case: a later receive must not end while an earlier one's `out` is half filled.
class Receiving::Turn {
 public:
  Turn(Receiving& receiving, Owner role, const Deadline* deadline) : owner_(receiving.owner_) {
    const auto is_decided = [&] {
      found = Owner::kNobody;
      return owner_.compare_exchange_strong(found, role) || found == Owner::kWaiter ||
             deadline == nullptr || (found == Owner::kLongDelivery && deadline->expired());
    };
    if (!is_decided()) poll_until(interruptible(receiving.endpoint_.timeout), is_decided);
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    if (*this) owner_ = Owner::kNobody;
  }

  explicit operator bool() const { return found == Owner::kNobody; }

  Owner found = Owner::kNobody;

 private:
  std::atomic<Owner>& owner_;
};

Receiving::Receiving(Endpoint& endpoint, std::shared_ptr<Receive> receive, const at::Tensor& out)
    : operation(std::move(receive)),
      number(endpoint.background.next_number()),
      is_for_gpu(out.defined() && out.is_cuda()),
      endpoint_(endpoint) {
  if (!out.defined()) return;
  check_destination(out);
  if (is_for_gpu) refuse_capture();
  out_ = Destination(out, *operation);
}

void Receiving::start(std::optional<Origin> origin) {
  if (is_for_gpu) {
    DevicePath& path = endpoint_.device_path(out_.device());
    const TorchGpu& target = path.on(out_.device());
    if (!origin) origin.emplace(target).record();
    side_ = std::make_unique<SideCopy>(path, target, operation->tag, *origin);
  }
  endpoint_.channel->start(operation);
}

ProfiledRange Receiving::profile(const char* action) {
  const Descriptor* tensor = operation->expected ? &*operation->expected : nullptr;
  if (operation->done && !operation->error) tensor = &operation->descriptor;
  is_size_profiled_.store(tensor != nullptr, std::memory_order_relaxed);
  return endpoint_.profile(action, *operation, tensor);
}

std::exception_ptr Receiving::run(const Deadline& deadline) {
  operation->host_only = is_capturing();
  std::exception_ptr late_interrupt = await(deadline, true);
  deliver_or_give_back(deadline);
  return late_interrupt;
}

void Receiving::deliver_or_give_back(const Deadline& deadline) {
  try {
    deliver_to_caller(deadline);
  } catch (...) {
    give_back();
    throw;
  }
}

void Receiving::wait(const Deadline& deadline) {
  if (is_for_gpu || (state_ == State::kDelivered && stream_.is_cuda())) refuse_capture();
  if (state_ == State::kPending) {
    const Turn turn(*this, Owner::kWaiter, &deadline);
    if (turn.found == Owner::kWaiter)
      throw Error(Fault::kOther, "another thread is already waiting for this Work");
    if (!turn) throw Error(Fault::kTimeout, "another thread is still delivering this Work");
    if (state_ == State::kPending) {
      await(deadline, false);
      if (!side_ && operation->descriptor.placement != Placement::kHost) refuse_capture();
      deliver_to_caller(deadline);
    }
  }
  if (state_ != State::kDelivered)
    throw failure_.value_or(Error(Fault::kOther, "the receive was cancelled"));
  if (side_) side_->make_current_stream_follow();
  is_followed_ = true;
  stream_.make_current_stream_follow();
}

bool Receiving::is_completed() {
  if (!endpoint_.channel->test(*operation) || operation->is_withdrawn) return false;
  if (operation->error) await(Deadline(0), false);  // Throws it.
  if (is_for_gpu && endpoint_.background.try_to_deliver(*this)) return false;
  if (state_ == State::kPending) {
    const Turn turn(*this, Owner::kLongDelivery, nullptr);
    if (!turn) return false;
    if (operation->descriptor.placement != Placement::kHost) refuse_capture();
    try {
      if (state_ == State::kPending) deliver_to_caller(moment());
    } catch (const Error& error) {
      if (error.fault() != Fault::kTimeout) throw;
    }
  }
  if (state_ == State::kFailed) throw Error(*failure_);
  return state_ == State::kDelivered && (!side_ || side_->has_finished());
}

bool Receiving::withdraw() {
  const Deadline now(0);
  const Turn turn(*this, Owner::kWaiter, &now);
  if (!turn) return false;
  const bool is_withdrawn =
      endpoint_.channel->withdraw(operation) ||
      (operation->descriptor.placement == Placement::kDeviceTicket && give_back());
  if (!is_withdrawn) return false;
  endpoint_.background.remove(number);
  if (side_ && side_->has_begun() && unpacker_.writes_to_out()) {
    // Parts of the message may be queued for `out`. They come before whatever the caller does next.
    {
      const SideCopy::Scope on_side(*side_, true);
      side_->mark_finished();
    }
    side_->make_current_stream_follow();
  }
  return true;
}

bool Receiving::is_unfinished() const {
  return !is_settled() || is_refused_in_silence() ||
         (is_for_gpu && state_ == State::kDelivered && !is_followed_);
}

Condition Receiving::deliver_in_background(const Deadline* deadline, bool is_dropped) {
  const Placement placement = operation->descriptor.placement;
  const bool is_ticket = placement == Placement::kDeviceTicket;
  const Turn turn(*this,
                  is_ticket && deadline != nullptr ? Owner::kLongDelivery : Owner::kBriefDelivery,
                  deadline);
  if (!turn) return soon;
  if (is_dropped && is_refused_in_silence()) await(Deadline(0), false);  // Throws the refusal.
  // Without `out`, only a ticket needs delivering, because the sender needs it back.
  if (!is_settled() && (out_ || is_ticket)) {
    if (DevicePath* const path = endpoint_.device_path(); is_ticket && !side_ && path != nullptr) {
      side_ = std::make_unique<SideCopy>(*path, *path, operation->tag, Origin(*path));
    }
    if (side_ && deadline == nullptr) {
      if (Condition is_ready = side_->readiness(*operation); !is_ready()) return is_ready;
    }
    try {
      deliver(deadline != nullptr ? *deadline : moment(), deadline != nullptr);
    } catch (const Error& error) {
      if (error.fault() != Fault::kTimeout) throw;
      return soon;
    }
  }
  const bool is_unfollowed = side_ && is_dropped && state_ == State::kDelivered && !is_followed_;
  return is_unfollowed ? side_->make_origin_follow() : nullptr;
}

// Waits in the channel. Returns an interrupt that came too late to withdraw the receive.
std::exception_ptr Receiving::await(const Deadline& deadline, bool posts) {
  const auto on_arrival = [this](const Descriptor& descriptor, const Arrival& arrival) {
    upload_early(descriptor, arrival);
  };
  try {
    if (posts) return endpoint_.channel->run(operation, deadline, on_arrival);
    endpoint_.channel->wait(operation, deadline, on_arrival);
    return nullptr;
  } catch (const Error& error) {
    if (!operation->done || !operation->is_unfit) throw;
    has_told_of_refusal_ = true;
    if (operation->host_only && operation->descriptor.placement != Placement::kHost)
      refuse_capture();
    throw Error(Fault::kInvalid,
                error.cause() + ": it is " + type_text(*operation->expected) +
                    ", and the message is " + type_text(operation->descriptor),
                "The message is still there to be received");
  }
}

// Delivers on the caller's thread, after the earlier background receives that must precede it.
void Receiving::deliver_to_caller(const Deadline& deadline) {
  if (!is_size_profiled_.load(std::memory_order_relaxed)) profile("received");
  endpoint_.background.deliver_before(number, is_for_gpu ? operation->tag : kNoTag, deadline);
  const bool may_wait = operation->descriptor.placement == Placement::kDeviceTicket;
  deliver(may_wait && deadline.seconds_left() < kMomentSeconds ? moment() : deadline, true);
  if (side_) endpoint_.background.remove(number, false);
}

// Turns the finished receive into its result, and queues any GPU copies.
void Receiving::deliver(const Deadline& deadline, bool is_awaited) {
  if (const auto earlier = std::move(operation->progress))
    unpacker_ = *std::static_pointer_cast<Unpacker>(earlier);
  std::optional<SideCopy::Scope> on_side;
  if (side_) on_side.emplace(*side_, is_awaited);
  at::Tensor values;
  const auto fill = [&] {
    const at::Tensor& out = out_.checked();
    if (out.is_cuda()) record_use(out);
    copy_values(out, values);
  };
  try {
    values = unpacker_.take(endpoint_, out_, *operation, deadline);
    if (out_ && values.defined()) {
      // The GIL keeps the program from freeing the storage under the janitor's copy.
      janitor::is_this_thread() ? interpreter::with_gil(fill) : fill();
      endpoint_.channel->count(&Stats::copies);
    }
  } catch (const Error& error) {
    if (error.fault() == Fault::kTimeout) throw;
    // Make the error final. The block may be the sender's again, and hold another tensor.
    failure_ = error;
    state_ = State::kFailed;
    throw;
  }
  if (!out_) result = values;
  if (side_) {
    side_->mark_finished();
  } else {
    stream_ = StartingStream(out_ ? out_.device() : values.device());
  }
  operation->arrival = {};
  unpacker_ = {};
  out_ = {};
  state_ = State::kDelivered;
}

// Leaves a message that has come, and is not yet delivered, to the next receive.
bool Receiving::give_back() {
  if (is_settled() || !operation->arrival.payload) return false;
  if (!operation->progress && !unpacker_.writes_to_out())
    operation->progress = std::make_shared<Unpacker>(unpacker_);
  state_ = State::kGivenBack;
  endpoint_.channel->give_back(*operation);
  return true;
}

// Uploads what has arrived, to overlap with the rest of the transfer.
void Receiving::upload_early(const Descriptor& descriptor, const Arrival& arrival) {
  if (!unpacker_.is_worth_uploading(arrival) || is_capturing()) return;
  std::optional<SideCopy::Scope> on_side;
  if (side_) {
    endpoint_.background.deliver_before(number, operation->tag, moment());
    on_side.emplace(*side_, true);
  }
  unpacker_.upload(endpoint_, out_, descriptor, arrival);
}

}  // namespace shm_tensor
