#pragma once

#include <c10/core/StreamGuard.h>

#include <memory>

#include "binding/destination.h"
#include "binding/endpoint.h"
#include "binding/signals.h"

namespace shm_tensor::binding {

// One receive, from its posting until the caller has its tensor. The GIL guards it.
class Receiving {
 public:
  Receiving(Endpoint& endpoint, py::handle tag, py::handle out, bool as_bytes = false,
            std::shared_ptr<Claim> claim = nullptr)
      : endpoint_(endpoint), receive_(std::make_shared<Receive>()) {
    receive_->tag = to_tag(tag);
    receive_->as_bytes = as_bytes;
    receive_->claim = std::move(claim);
    if (out.is_none()) return;
    result_ = py::reinterpret_borrow<py::object>(out);
    out_ = Destination(to_destination(out), *receive_);
    stream_ = StartingStream(out_.device());
  }

  static py::object try_receive(Endpoint& endpoint, py::handle tag) {
    const std::int64_t number = to_tag(tag);
    auto receive = without_gil(
        [&] { return endpoint.channel->try_receive(number, Deadline(endpoint.timeout)); });
    endpoint.finish_adopted();
    return receive ? Receiving(endpoint, std::move(receive)).deliver() : py::none();
  }

  void start() const {
    const WithoutGil unlocked;
    endpoint_.channel->start(receive_);
  }

  py::object run(py::handle timeout) { return finish(timeout, true); }
  py::object wait(py::handle timeout) { return finish(timeout, false); }

  bool is_completed() {
    if (!without_gil([&] { return endpoint_.channel->test(*receive_); })) return false;
    // "Completed" promises that `out` is filled.
    try {
      if (!waiting_ && !is_settled()) wait(py::none());
    } catch (const Error&) {
      if (!receive_->error) throw;
    }
    return is_settled();
  }

  bool withdraw() {
    return !waiting_ && without_gil([&] { return endpoint_.channel->withdraw(receive_); });
  }

  const std::shared_ptr<Receive>& operation() const { return receive_; }
  bool is_settled() const { return delivered_ || (receive_->done && receive_->error); }

  // For a finished receive whose Work was dropped. Any thread may call it.
  void deliver_unasked() {
    if (receive_->error) return;
    // Without `out` only a ticket needs anything: the sender wants it back.
    if (!out_ && receive_->descriptor.placement != Placement::kDeviceTicket) return;
    if (!out_) stream_ = StartingStream(endpoint_.device());
    const c10::OptionalStreamGuard on_its_stream(stream_.stream());
    deliver(true);
  }

 private:
  Receiving(Endpoint& endpoint, std::shared_ptr<Receive> finished)
      : endpoint_(endpoint), receive_(std::move(finished)) {}

  py::object finish(py::handle timeout, bool start) {
    const Deadline deadline = interruptible(to_seconds(timeout, endpoint_.timeout));
    stream_.make_current_stream_follow();
    if (delivered_) return result_;
    if (waiting_) throw Error(Fault::kOther, "another thread is already waiting for this Work");
    waiting_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> done(&waiting_, [](bool* flag) { *flag = false; });
    const std::exception_ptr late_interrupt = await(deadline, start);
    endpoint_.finish_adopted();
    try {
      deliver();
    } catch (const Error& error) {
      // Its block may have gone back to the sender, so a second try could read another tensor.
      if (error.fault() != Fault::kTimeout) receive_->error = error;
      throw;
    }
    raise_later(late_interrupt);
    return result_;
  }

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
      if (error.fault() != Fault::kInvalid || !out_) throw;
      throw Error(Fault::kInvalid, error.cause() + ": " + out_.why_unfit(receive_->descriptor),
                  "The message is still there to be received");
    }
  }

  // Chooses where a GPU tensor is first put. Null if this rank wants it on the CPU or has no GPU.
  const DevicePath* prepare_landing(const Descriptor& message) {
    const bool out_on_gpu = out_ && out_.device().is_cuda();
    if (out_ && !out_on_gpu && message.placement == Placement::kDeviceStaged) return nullptr;
    destination_ = out_on_gpu ? out_.device() : current_cuda_device();
    if (!destination_) return nullptr;
    const DevicePath& gpu = endpoint_.device_path(*destination_);
    const Descriptor descriptor = out_.view(message);
    const at::Tensor out = out_on_gpu ? out_.part_for(message) : at::Tensor();
    lands_in_out_ = out_on_gpu && out.device() == gpu.device && is_plain(out);
    if (lands_in_out_) {
      landing_ = out;
      record_use(out);
    } else if (!landing_.defined() || !describe(landing_).same_tensor_type(descriptor)) {
      landing_ = allocate_tensor(descriptor, gpu.device);
    }
    return &gpu;
  }

  // Overlaps the copy to the GPU with the rest of the transfer. Called without the GIL.
  void upload_early(const Descriptor& descriptor, const Arrival& arrival) {
    constexpr std::size_t kWorthwhile = 2 << 20;
    if (arrival.length < upload_.queued + kWorthwhile) return;
    const WithGil gil;
    const DevicePath* const gpu = prepare_landing(descriptor);
    if (gpu == nullptr) return;
    const cuda::Stream stream = gpu->current_stream();
    const WithoutGil unlocked;
    gpu->link->upload(upload_, arrival, device_address(landing_), stream);
  }

  // Returns the message's values, or an undefined tensor if they are already in `out`.
  at::Tensor take_values() {
    const Descriptor& message = receive_->descriptor;
    const DevicePath* const gpu =
        message.placement == Placement::kHost ? nullptr : prepare_landing(message);
    if (gpu != nullptr) {
      const cuda::Stream stream = gpu->current_stream();
      const WithoutGil unlocked;
      // The message has been taken, so a short timeout of the call's must not lose it.
      gpu->link->deliver(*receive_, upload_, device_address(landing_), stream,
                         interruptible(endpoint_.timeout));
      if (lands_in_out_) return {};
      return out_ ? landing_ : landing_.to(*destination_);
    }
    if (message.placement == Placement::kDeviceTicket) {
      throw_malformed("the peer sent a GPU ticket to a rank without a GPU");
    }
    if (!receive_->arrival.payload) return out_.left_behind(message);
    return wrap(std::move(receive_->arrival.payload), out_.view(message));
  }

  // With `keep_gil`, no other thread can get past a later receive while `out` is half filled.
  py::object deliver(bool keep_gil = false) {
    const at::Tensor values = take_values();
    if (!out_) {
      result_ = to_python(values);
    } else if (values.defined()) {
      const at::Tensor out = out_.part_for(receive_->descriptor);
      std::optional<WithoutGil> unlocked;
      if (!keep_gil) unlocked.emplace();
      copy_values(out, values);
      endpoint_.channel->count(&Stats::copies);
    }
    stream_ = StartingStream(out_ ? out_.device() : values.device());
    delivered_ = true;
    receive_->arrival = {};
    upload_ = {};
    landing_.reset();
    out_ = {};
    return result_;
  }

  Endpoint& endpoint_;
  std::shared_ptr<Receive> receive_;
  Destination out_;
  StartingStream stream_;
  py::object result_;
  bool waiting_ = false;
  bool delivered_ = false;

  std::optional<at::Device> destination_;
  at::Tensor landing_;
  bool lands_in_out_ = false;
  DeviceLink::Upload upload_;
};

}  // namespace shm_tensor::binding
