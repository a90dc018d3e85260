#pragma once

#include <memory>
#include <optional>
#include <string>

#include "binding/devices.h"
#include "binding/pin.h"
#include "binding/profiler.h"
#include "binding/unattended.h"

namespace shm_tensor::binding {

// One rank's end of a channel, in terms of tensors. The GIL guards it.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  // For a channel that is dropped, or still open at exit.
  static constexpr double kLastChanceSeconds = 5;

  Endpoint(std::shared_ptr<Channel> opened, double seconds, bool is_local)
      : channel(std::move(opened)), timeout(seconds), is_local_(is_local) {
    if (is_local) DeviceLink::stand_by(*channel);
  }
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  ~Endpoint() {
    if (channel->in_forked_child()) return;
    try {
      close(Deadline(std::min(timeout, kLastChanceSeconds)));
    } catch (const std::exception& error) {
      std::fprintf(stderr, "shm_tensor: %s\n", error.what());
    }
  }

  std::shared_ptr<Send> prepare_send(at::Tensor tensor, const Subject& subject, bool is_blocking) {
    auto send = std::make_shared<Send>();
    static_cast<Subject&>(*send) = subject;
    send->descriptor = describe(tensor);
    const std::size_t size = send->descriptor.tensor_bytes();
    if (tensor.is_cuda()) refuse_capture();
    const DevicePath* const gpu = tensor.is_cuda() ? &device_path(tensor.device()) : nullptr;
    if (gpu != nullptr) report_route(*gpu, size);
    if (!is_plain(tensor) || (gpu != nullptr && tensor.device() != gpu->device)) {
      // Straight into the pool if it fits, so that this is the only copy.
      const at::Device device = gpu != nullptr ? gpu->device : at::kCPU;
      const at::Tensor packed = allocate(send->descriptor, size, device);
      const WithoutGil unlocked;
      copy_values(packed, tensor);
      tensor = packed;
      channel->count(&Stats::copies);
    }
    // The storage, not the tensor: Megatron swaps a tensor's .data right after isend.
    send->keepalive = std::make_shared<Pin>(tensor.storage());
    if (gpu == nullptr) {
      send->data = static_cast<const std::byte*>(tensor.const_data_ptr());
      return send;
    }
    record_use(tensor);
    const cuda::Stream stream = gpu->current_stream();
    const WithoutGil unlocked;
    gpu->link->prepare(send, device_address(tensor), stream, is_blocking);
    return send;
  }

  ProfiledRange profile(const char* action, const Subject& subject,
                        const Descriptor* tensor) const {
    return {action, channel->options().peer, subject, tensor};
  }

  // `like` is a tensor without elements that gives the dtype and the device.
  py::object empty(const std::vector<std::int64_t>& shape, py::handle like) {
    const at::Tensor& model = to_tensor(like, "the tensor asked for");
    const Descriptor descriptor = describe(model.scalar_type(), shape);
    const std::size_t size = descriptor.tensor_bytes();
    if (size > channel->pool_bytes()) {
      throw Error(Fault::kInvalid,
                  "a tensor of " + bytes_text(size) + " does not fit the pool of " +
                      bytes_text(channel->pool_bytes()),
                  "Pass a larger pool_bytes, or send an ordinary tensor");
    }
    if (model.is_cuda()) refuse_capture();
    return to_python(allocate(descriptor, size, model.device()));
  }

  // Sees to it that `leftover` goes soon after the send is done, even with no further call.
  void tidy_after(const std::shared_ptr<Send>& send, std::weak_ptr<void> leftover) {
    const auto tidy = [weak = weak_from_this()]() -> Condition {
      if (const auto self = weak.lock()) without_gil([&] { self->channel->drop_finished(); });
      return nullptr;
    };
    Janitor::get().watch({[send] { return send->done.load(); }, std::move(leftover), tidy});
  }

  // Has a receive delivered once it is done, even with no further call.
  void adopt(const std::shared_ptr<UnattendedReceives::Entry>& entry) {
    const auto tidy = [weak = weak_from_this(), number = entry->number]() -> Condition {
      const auto self = weak.lock();
      if (!self) return nullptr;
      Condition later = self->unattended.try_to_deliver(number);
      without_gil([&] { self->channel->drop_finished(); });
      return later;
    };
    const auto is_done = [receive = entry->operation()] { return receive->done.load(); };
    Janitor::get().watch({is_done, unattended.add(entry), tidy, !entry->is_dropped});
  }

  // `gpu` is the one that was current in connect(), or -1. `on_route` hears once how CUDA tensors
  // are sent, and whether IPC was to be expected.
  void expect_cuda(int gpu, py::object on_route) {
    connecting_gpu_ = gpu;
    on_route_ = std::move(on_route);
  }

  // Where a CUDA tensor without an `out` belongs. Empty in a process without a GPU.
  std::optional<at::Device> receiving_device() const {
    const int known = device_ ? int{device_->device.index()} : connecting_gpu_;
    const int index = Callbacks::cuda.attr("receiving_device")(known).cast<int>();
    return index < 0 ? std::nullopt : std::optional(cuda_device(index));
  }

  // The GPU that this channel uses, or the CPU before its first CUDA tensor.
  at::Device device() const { return device_ ? device_->device : at::kCPU; }

  DevicePath& device_path(at::Device device) {
    if (!device_) {
      // Making one runs Python code, so another thread could otherwise make a second.
      std::unique_lock lock(device_mutex_, std::defer_lock);
      {
        const WithoutGil unlocked;
        lock.lock();
      }
      if (!device_) device_ = std::make_unique<DevicePath>(channel, device, is_local_);
    }
    return *device_;
  }

  std::optional<std::string> cuda_route() const {
    if (!device_) return std::nullopt;
    const WithoutGil unlocked;
    return device_->link->route();
  }

  py::dict stats() const {
    const Stats stats = channel->stats();
    using py::literals::operator""_a;
    return py::dict("messages_sent"_a = stats.messages_sent,
                    "messages_received"_a = stats.messages_received,
                    "bytes_sent"_a = stats.bytes_sent, "bytes_received"_a = stats.bytes_received,
                    "copies"_a = stats.copies, "pool_misses"_a = stats.pool_misses,
                    "wait_seconds"_a = std::chrono::duration<double>(stats.waited).count());
  }

  void close(const Deadline& deadline) {
    if (channel->in_forked_child()) return;
    unattended.deliver_all(deadline);
    const std::shared_ptr<DeviceLink> link = device_ ? device_->link : nullptr;
    const WithoutGil unlocked;
    try {
      if (link) link->close(deadline, deadline.seconds() > kLastChanceSeconds);
    } catch (...) {
      channel->abort();
      throw;
    }
    channel->close(deadline);
  }

  // Closes at once, and drops what is unsent.
  void abort() const {
    without_gil([&] { channel->abort(); });
  }

  const std::shared_ptr<Channel> channel;
  const double timeout;
  UnattendedReceives unattended;

 private:
  // Before the send, so that a warning which is made an error loses nothing.
  void report_route(const DevicePath& gpu, std::size_t size) {
    const auto route = without_gil([&] { return gpu.link->newly_settled_route(); });
    if (route && on_route_) on_route_(*route, is_local_);
    if (is_local_ && size > channel->pool_bytes()) {
      Callbacks::cuda.attr("warn_of_large_tensor")(bytes_text(size),
                                                   bytes_text(channel->pool_bytes()));
    }
  }

  // In the pool if it has room, and otherwise an ordinary tensor.
  at::Tensor allocate(const Descriptor& descriptor, std::size_t size, at::Device device) {
    Buffer bytes;
    if (device.is_cpu()) {
      const WithoutGil unlocked;
      bytes = channel->allocate(size);
    } else if (const DevicePath& gpu = device_path(device); gpu.device == device) {
      const cuda::Stream stream = gpu.current_stream();
      const WithoutGil unlocked;
      bytes = gpu.link->allocate(size, stream);
    }
    if (bytes) return wrap(std::move(bytes), descriptor, device);
    channel->count(&Stats::pool_misses);
    return allocate_tensor(descriptor, device);
  }

  const bool is_local_;
  int connecting_gpu_ = -1;
  py::object on_route_;
  std::mutex device_mutex_;
  std::unique_ptr<DevicePath> device_;
};

}  // namespace shm_tensor::binding
