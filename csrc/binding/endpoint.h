#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "binding/devices.h"
#include "binding/janitor.h"
#include "binding/pin.h"

namespace shm_tensor::binding {

// One rank's end of a channel, in terms of tensors. The GIL guards it.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  // For a channel that is dropped, or still open at exit.
  static constexpr double kLastChanceSeconds = 5;

  Endpoint(std::shared_ptr<Channel> opened, double seconds, bool is_local)
      : channel(std::move(opened)), timeout(seconds), is_local_(is_local) {}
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

  std::shared_ptr<Send> prepare_send(py::handle object, py::handle tag) {
    at::Tensor tensor = to_tensor(object, "t");
    auto send = std::make_shared<Send>();
    send->tag = to_tag(tag);
    send->descriptor = describe(tensor);
    const std::size_t size = send->descriptor.tensor_bytes();
    const DevicePath* const gpu = tensor.is_cuda() ? &device_path(tensor.device()) : nullptr;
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
    gpu->link->prepare(send, device_address(tensor), stream);
    return send;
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
    return to_python(allocate(descriptor, size, model.device()));
  }

  // Sees to it that `leftover` goes soon after the operation is done, even with no further call.
  void tidy_after(std::shared_ptr<Operation> operation, std::weak_ptr<void> leftover) {
    Janitor::get().watch({std::move(operation), std::move(leftover), [weak = weak_from_this()] {
                            if (const auto self = weak.lock()) {
                              self->finish_adopted();
                              without_gil([&] { self->channel->drop_finished(); });
                            }
                          }});
  }

  // Takes over an operation whose Work was dropped, and calls `finish` once it is done.
  void adopt(const std::shared_ptr<Operation>& operation, std::function<void()> finish) {
    const auto adopted = std::make_shared<Adopted>(Adopted{operation, std::move(finish)});
    adopted_.push_back(adopted);
    if (operation->done) return finish_adopted();
    tidy_after(operation, adopted);
  }

  void finish_adopted() {
    if (adopted_.empty()) return;
    const py::error_scope keeps_the_exception_in_flight;
    std::list<std::shared_ptr<Adopted>> due;
    for (auto next = adopted_.begin(); next != adopted_.end();) {
      const auto adopted = next++;
      if ((*adopted)->operation->done) due.splice(due.end(), adopted_, adopted);
    }
    for (const auto& adopted : due) {
      try {
        adopted->finish();
      } catch (const std::exception& error) {
        std::fprintf(stderr, "shm_tensor: a receive whose Work was dropped failed: %s\n",
                     error.what());
      }
    }
  }

  // The GPU that this channel uses, or the CPU before its first CUDA tensor.
  at::Device device() const { return device_ ? device_->device : at::kCPU; }

  const DevicePath& device_path(at::Device device) {
    if (!device_) {
      // Making one runs Python code, so another thread could otherwise make a second.
      std::unique_lock lock(device_mutex_, std::defer_lock);
      {
        const WithoutGil unlocked;
        lock.lock();
      }
      const char* why_no_ipc = is_local_ ? "" : "CUDA IPC needs the shm transport";
      if (!device_) device_ = std::make_unique<DevicePath>(channel, device, why_no_ipc);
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
    finish_adopted();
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

 private:
  struct Adopted {
    std::shared_ptr<Operation> operation;
    std::function<void()> finish;
  };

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
  std::list<std::shared_ptr<Adopted>> adopted_;
  std::mutex device_mutex_;
  std::unique_ptr<DevicePath> device_;
};

}  // namespace shm_tensor::binding
