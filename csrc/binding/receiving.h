#pragma once

#include <memory>

#include "binding/destination.h"
#include "binding/endpoint.h"
#include "binding/side_copy.h"
#include "binding/signals.h"
#include "binding/unpacker.h"

namespace shm_tensor::binding {

// One receive, from its posting until the caller has its tensor. The GIL guards it.
//
// It has two phases. The channel first receives the message's bytes or ticket. Delivery then turns
// those into the result, which for a GPU means queueing copies. wait() delivers, and so does the
// janitor for the receives in BackgroundReceives.
class Receiving final : public BackgroundReceives::Entry {
 public:
  Receiving(Endpoint& endpoint, const Subject& subject, py::handle out, bool as_bytes = false,
            std::shared_ptr<Claim> claim = nullptr)
      : Receiving(endpoint, std::make_shared<Receive>()) {
    static_cast<Subject&>(*receive_) = subject;
    receive_->as_bytes = as_bytes;
    receive_->claim = std::move(claim);
    if (out.is_none()) return;
    const at::Tensor& tensor = to_destination(out);
    if (tensor.is_cuda()) refuse_capture();
    result_ = py::reinterpret_borrow<py::object>(out);
    out_ = Destination(tensor, *receive_);
  }

  static py::object try_receive(Endpoint& endpoint, const Subject& subject) {
    const bool host_only = is_capturing();
    const Deadline deadline(endpoint.timeout);
    std::shared_ptr<Receive> receive;
    try {
      const WithoutGil unlocked;
      receive = endpoint.channel->try_receive(subject, deadline, host_only);
    } catch (const Error& error) {
      if (host_only && error.fault() == Fault::kInvalid) refuse_capture();
      throw;
    }
    if (receive) {
      Receiving receiving(endpoint, std::move(receive));
      const ProfiledRange range = receiving.profile("try_recv");
      return receiving.deliver_to_caller(moment(), true);
    }
    endpoint.background.deliver_before(endpoint.background.next_number(),
                                       BackgroundReceives::kNoTag, moment());
    return py::none();
  }

  void start() {
    if (is_for_gpu()) {
      side_ = std::make_unique<SideCopy>(endpoint_.device_path(out_.device()), out_.device(),
                                         receive_->tag);
      side_->follow_caller();
    }
    const WithoutGil unlocked;
    endpoint_.channel->start(receive_);
  }

  // Opens a profiler range, with the tensor's size if that is known. If not, a second range gives
  // the size at delivery.
  ProfiledRange profile(const char* action) {
    const Descriptor* tensor = receive_->expected ? &*receive_->expected : nullptr;
    if (receive_->done && !receive_->error) tensor = &receive_->descriptor;
    is_size_profiled_ = tensor != nullptr;
    return endpoint_.profile(action, *receive_, tensor);
  }

  py::object run(py::handle timeout) {
    const ProfiledRange range = profile("recv");
    receive_->host_only = is_capturing();
    return finish(timeout, true);
  }
  py::object wait(py::handle timeout) { return finish(timeout, false); }

  // Implements Work.is_completed(). True promises that `out` is filled, even on a GPU.
  bool is_completed() {
    if (!side_) return settle();
    if (!has_arrived()) return false;
    if (endpoint_.background.try_to_deliver(number)) return false;
    return settle() && (receive_->error || side_->has_finished());
  }

  // Delivers the message if it has arrived. Returns whether wait() would end at once.
  bool settle() {
    if (!has_arrived()) return false;
    try {
      if (!waiting_ && !is_settled()) wait(py::float_(kMomentSeconds));
    } catch (const Error& error) {
      if (!receive_->error && error.fault() != Fault::kTimeout) throw;
    }
    return is_settled();
  }

  bool withdraw() {
    if (waiting_ || !without_gil([&] { return endpoint_.channel->withdraw(receive_); }))
      return false;
    endpoint_.background.remove(number);
    return true;
  }

  // Notes that the Work was dropped, so nobody will wait. Returns whether anything is left to do.
  bool drop() {
    is_dropped = true;
    return !is_settled() || (side_ && delivered_ && !is_followed_);
  }

  const std::shared_ptr<Receive>& operation() const override { return receive_; }
  bool has_side_copy() const { return side_ != nullptr; }

  Condition deliver_in_background(const Deadline* deadline) override {
    if (deadline != nullptr) await_other_thread(*deadline);
    if (waiting_ || delivering_) return soon;
    if (delivered_) return follow_if_dropped();
    const bool is_ticket = receive_->descriptor.placement == Placement::kDeviceTicket;
    // Without `out`, only a ticket needs delivering, because the sender needs it back.
    if (is_settled() || (!out_ && !is_ticket)) return nullptr;
    const Flag busy(delivering_);
    if (is_ticket && !side_ && endpoint_.device().is_cuda()) {
      side_ = std::make_unique<SideCopy>(endpoint_.device_path(at::kCUDA), endpoint_.device(),
                                         receive_->tag);
    }
    if (side_ && deadline == nullptr) {
      Condition is_ready = side_->readiness(*receive_);
      if (!without_gil(is_ready)) return is_ready;
    }
    try {
      deliver(deadline != nullptr ? *deadline : moment(), deadline != nullptr, true);
    } catch (const Error& error) {
      if (error.fault() != Fault::kTimeout) throw;
      return soon;
    }
    return follow_if_dropped();
  }

 private:
  static constexpr double kMomentSeconds = 0.001;
  static Deadline moment() { return Deadline(kMomentSeconds); }
  static bool soon() { return true; }

  // Sets a flag for the length of a scope.
  class Flag {
   public:
    explicit Flag(std::atomic<bool>& flag) : flag_(flag) { flag_ = true; }
    Flag(const Flag&) = delete;
    Flag& operator=(const Flag&) = delete;
    ~Flag() { flag_ = false; }

   private:
    std::atomic<bool>& flag_;
  };

  Receiving(Endpoint& endpoint, std::shared_ptr<Receive> receive)
      : endpoint_(endpoint), receive_(std::move(receive)) {
    number = endpoint.background.next_number();
  }

  bool is_for_gpu() const { return out_ && out_.device().is_cuda(); }
  bool is_settled() const { return delivered_ || (receive_->done && receive_->error); }
  bool has_arrived() const {
    return without_gil([&] { return endpoint_.channel->test(*receive_); });
  }

  Condition follow_if_dropped() const {
    return side_ && is_dropped && !is_followed_ ? side_->make_origin_follow() : nullptr;
  }

  // Waits for another thread's delivery. The janitor's is short, but another caller's can be long.
  void await_other_thread(const Deadline& deadline) const {
    while (delivering_ && !deadline.expired()) {
      without_gil([&] { return poll_until(deadline, [this] { return !delivering_; }); });
    }
  }

  // Waits for the message, delivers it, and makes the current stream follow the copies. With
  // `start` it also posts the receive, for a blocking recv().
  py::object finish(py::handle timeout, bool start) {
    const Deadline deadline = interruptible(to_seconds(timeout, endpoint_.timeout));
    if (side_ || stream_.is_cuda()) refuse_capture();
    if (!delivered_) {
      if (waiting_) throw Error(Fault::kOther, "another thread is already waiting for this Work");
      const Flag busy(waiting_);
      if (delivering_) await_other_thread(interruptible(endpoint_.timeout));
      if (delivering_) throw Error(Fault::kTimeout, "another thread is still delivering this Work");
      if (!delivered_) {
        const std::exception_ptr late_interrupt = await(deadline, start);
        if (!start && !side_ && receive_->descriptor.placement != Placement::kHost)
          refuse_capture();
        deliver_to_caller(deadline, start);
        raise_later(late_interrupt);
      }
    }
    if (side_) side_->make_current_stream_follow();
    is_followed_ = true;
    stream_.make_current_stream_follow();
    return result_;
  }

  // Waits in the channel, without the GIL. Returns an interrupt that came too late to withdraw.
  std::exception_ptr await(const Deadline& deadline, bool start) {
    const auto on_arrival = [this](const Descriptor& descriptor, const Arrival& arrival) {
      upload_early(descriptor, arrival);
    };
    try {
      const WithoutGil unlocked;
      if (start) return endpoint_.channel->run(receive_, deadline, on_arrival);
      endpoint_.channel->wait(receive_, deadline, on_arrival);
      return nullptr;
    } catch (const Error& error) {
      if (error.fault() != Fault::kInvalid) throw;
      if (receive_->host_only && receive_->descriptor.placement != Placement::kHost)
        refuse_capture();
      if (!out_) throw;
      throw Error(Fault::kInvalid, error.cause() + ": " + out_.why_unfit(receive_->descriptor),
                  "The message is still there to be received");
    }
  }

  // Delivers on the caller's thread, after the earlier background receives that must precede it.
  //
  // With `is_last_try` there is no Work to retry with and a timeout loses the tensor. So the
  // delivery gets the channel's timeout, and not what is left of the call's.
  py::object deliver_to_caller(const Deadline& deadline, bool is_last_try) {
    if (!is_size_profiled_) profile("received");
    const std::int64_t tag = is_for_gpu() ? receive_->tag : BackgroundReceives::kNoTag;
    endpoint_.background.deliver_before(number, tag, deadline);
    const double seconds = is_last_try ? endpoint_.timeout : deadline.seconds_left();
    try {
      deliver(interruptible(std::max(seconds, kMomentSeconds)), true, false);
    } catch (const Error& error) {
      if (error.fault() != Fault::kTimeout || !is_last_try) throw;
      throw Error(Fault::kTimeout, error.cause(), "The tensor is lost. " + error.remedy());
    }
    if (side_) endpoint_.background.remove(number);
    return result_;
  }

  // Turns the finished receive into its result, and queues any GPU copies. With `keep_gil`, no
  // other thread can complete a later receive while `out` is half filled.
  void deliver(const Deadline& deadline, bool is_awaited, bool keep_gil) {
    std::optional<SideCopy::Scope> on_side;
    if (side_) on_side.emplace(*side_, is_awaited);
    at::Tensor values;
    try {
      values = unpacker_.take(endpoint_, out_, *receive_, deadline);
      if (out_ && values.defined()) {
        const at::Tensor out = out_.part_for(receive_->descriptor);
        if (out.is_cuda()) record_use(out);
        std::optional<WithoutGil> unlocked;
        if (!keep_gil) unlocked.emplace();
        copy_values(out, values);
        endpoint_.channel->count(&Stats::copies);
      }
    } catch (const Error& error) {
      // Make the error final. The block may be the sender's again, and hold another tensor.
      if (error.fault() != Fault::kTimeout) receive_->error = error;
      throw;
    }
    if (!out_) result_ = to_python(values);
    if (side_) {
      side_->mark_finished();
    } else {
      stream_ = StartingStream(out_ ? out_.device() : values.device());
    }
    delivered_ = true;
    receive_->arrival = {};
    unpacker_ = {};
    out_ = {};
  }

  // Uploads what has arrived, to overlap with the rest of the transfer. Called without the GIL.
  void upload_early(const Descriptor& descriptor, const Arrival& arrival) {
    if (!unpacker_.is_worth_uploading(arrival)) return;
    const WithGil gil;
    if (is_capturing()) return;
    std::optional<SideCopy::Scope> on_side;
    if (side_) {
      endpoint_.background.deliver_before(number, receive_->tag, moment());
      on_side.emplace(*side_, true);
    }
    unpacker_.upload(endpoint_, out_, descriptor, arrival);
  }

  Endpoint& endpoint_;
  std::shared_ptr<Receive> receive_;
  Destination out_;
  Unpacker unpacker_;
  std::unique_ptr<SideCopy> side_;
  StartingStream stream_;  // The stream of a delivery without a side copy.
  py::object result_;
  std::atomic<bool> waiting_{false};
  std::atomic<bool> delivering_{false};
  bool delivered_ = false;
  bool is_followed_ = false;
  bool is_size_profiled_ = false;
};

}  // namespace shm_tensor::binding
