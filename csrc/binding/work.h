#pragma once

#include <memory>

#include "binding/endpoint.h"

namespace shm_tensor::binding {

class SendWork {
 public:
  SendWork(std::shared_ptr<Endpoint> endpoint, py::handle tensor, py::handle tag)
      : endpoint_(std::move(endpoint)),
        send_(endpoint_->prepare_send(tensor, tag)),
        stream_(THPVariable_Unpack(tensor.ptr()).device()) {}

  void start() const {
    const WithoutGil unlocked;
    endpoint_->channel->start(send_);
  }

  void run() const {
    const WithoutGil unlocked;
    endpoint_->channel->run(send_, interruptible(endpoint_->timeout));
  }

  void wait(py::handle timeout) const {
    const Deadline deadline = interruptible(to_seconds(timeout, endpoint_->timeout));
    const WithoutGil unlocked;
    endpoint_->channel->wait(send_, deadline);
    stream_.make_current_stream_follow();
  }

  bool is_completed() const {
    const WithoutGil unlocked;
    return endpoint_->channel->test(*send_);
  }

 private:
  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<Send> send_;
  StartingStream stream_;
};

class ReceiveWork {
 public:
  ReceiveWork(std::shared_ptr<Endpoint> endpoint, py::handle tag, py::handle out)
      : endpoint_(std::move(endpoint)), receive_(std::make_shared<Receive>()) {
    receive_->tag = to_tag(tag);
    if (out.is_none()) return;
    result_ = py::reinterpret_borrow<py::object>(out);
    // An alias, which keeps this storage whatever happens to the caller's tensor meanwhile.
    out_ = to_destination(out).tensor_data();
    stream_ = StartingStream(out_.device());
    receive_->expected = describe(out_);
    if (out_.is_cpu() && is_plain(out_)) {
      receive_->out = static_cast<std::byte*>(out_.mutable_data_ptr());
      receive_->keepalive = std::make_shared<c10::Storage>(out_.storage());
    }
  }

  static py::object try_receive(const std::shared_ptr<Endpoint>& endpoint, py::handle tag) {
    const std::int64_t number = to_tag(tag);
    std::shared_ptr<Receive> receive;
    {
      const WithoutGil unlocked;
      receive = endpoint->channel->try_receive(number, interruptible(endpoint->timeout));
    }
    return receive ? ReceiveWork(endpoint, std::move(receive)).deliver() : py::none();
  }

  void start() const {
    const WithoutGil unlocked;
    endpoint_->channel->start(receive_);
  }

  py::object run(py::handle timeout) { return finish(timeout, true); }
  py::object wait(py::handle timeout) { return finish(timeout, false); }

  bool is_completed() {
    {
      const WithoutGil unlocked;
      if (!endpoint_->channel->test(*receive_)) return false;
    }
    // "Completed" promises that `out` is filled.
    try {
      if (!receive_->error && !waiting_ && !delivered_) wait(py::none());
    } catch (const Error&) {
      if (!receive_->error) throw;
    }
    return delivered_ || receive_->error.has_value();
  }

 private:
  ReceiveWork(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<Receive> finished)
      : endpoint_(std::move(endpoint)), receive_(std::move(finished)) {}

  py::object finish(py::handle timeout, bool start) {
    const Deadline deadline = interruptible(to_seconds(timeout, endpoint_->timeout));
    stream_.make_current_stream_follow();
    if (delivered_) return result_;
    if (waiting_) throw Error(Fault::kOther, "another thread is already waiting for this Work");
    waiting_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> done(&waiting_, [](bool* flag) { *flag = false; });
    try {
      const auto on_arrival = [this](const Descriptor& descriptor, const Arrival& arrival) {
        upload_early(descriptor, arrival);
      };
      const WithoutGil unlocked;
      if (start) {
        endpoint_->channel->run(receive_, deadline, on_arrival);
      } else {
        endpoint_->channel->wait(receive_, deadline, on_arrival);
      }
    } catch (const Error& error) {
      if (error.fault() != Fault::kInvalid || !out_.defined()) throw;
      throw Error(Fault::kInvalid, error.what() + (": it is " + type_text(describe(out_))) +
                                       ", and the message is " + type_text(receive_->descriptor) +
                                       ". The message is still there to be received");
    }
    try {
      return deliver();
    } catch (const Error& error) {
      // Its block may have gone back to the sender, so a second try could read another tensor.
      if (error.fault() != Fault::kTimeout) receive_->error = error;
      throw;
    }
  }

  // Where a GPU tensor is first put. Null if this rank wants it on the CPU or has no GPU.
  const DevicePath* prepare_landing(const Descriptor& descriptor) {
    const bool out_on_gpu = out_.defined() && out_.is_cuda();
    if (out_.defined() && !out_on_gpu && descriptor.placement == Placement::kDeviceStaged) {
      return nullptr;
    }
    destination_ = out_on_gpu ? out_.device() : current_cuda_device();
    if (!destination_) return nullptr;
    const DevicePath& gpu = endpoint_->device_path(*destination_);
    if (out_on_gpu && out_.device() == gpu.device && is_plain(out_)) {
      landing_ = out_;
      record_use(out_);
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

  py::object deliver() {
    const Descriptor& descriptor = receive_->descriptor;
    const DevicePath* const gpu =
        descriptor.placement == Placement::kHost ? nullptr : prepare_landing(descriptor);
    at::Tensor tensor;
    if (gpu != nullptr) {
      const cuda::Stream stream = gpu->current_stream();
      const WithoutGil unlocked;
      // The message has been taken, so a short timeout of the call's must not lose it.
      gpu->link->deliver(*receive_, upload_, device_address(landing_), stream,
                         interruptible(endpoint_->timeout));
      tensor = out_.defined() ? landing_ : landing_.to(*destination_);
    } else if (descriptor.placement == Placement::kDeviceTicket) {
      throw_malformed("the peer sent a GPU ticket to a rank without a GPU");
    } else if (receive_->arrival.payload) {
      tensor = wrap(std::move(receive_->arrival.payload), descriptor);
    }

    if (!out_.defined()) {
      result_ = to_python(tensor);
    } else if (tensor.defined() && !tensor.is_same(out_)) {
      const WithoutGil unlocked;
      copy_values(out_, tensor);
      endpoint_->channel->count(&Stats::copies);
    }
    if (tensor.defined())
      stream_ = StartingStream(out_.defined() ? out_.device() : tensor.device());
    delivered_ = true;
    receive_->arrival = {};
    upload_ = {};
    landing_.reset();
    return result_;
  }

  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<Receive> receive_;
  at::Tensor out_;
  StartingStream stream_;
  py::object result_;
  bool waiting_ = false;
  bool delivered_ = false;

  std::optional<at::Device> destination_;
  at::Tensor landing_;
  DeviceLink::Upload upload_;
};

}  // namespace shm_tensor::binding
