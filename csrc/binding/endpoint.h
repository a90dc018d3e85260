#pragma once

#include <memory>
#include <optional>
#include <string>

#include "binding/background_receives.h"
#include "binding/devices.h"
#include "binding/pin.h"
#include "binding/profiler.h"

namespace shm_tensor::binding {

// One rank's end of a channel, in terms of tensors. The GIL guards it.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  // The timeout for closing a channel that is dropped, or still open at exit.
  static constexpr double kLastChanceSeconds = 5;

  Endpoint(std::shared_ptr<Channel> opened, double seconds, bool is_local)
      : channel(std::move(opened)), timeout(seconds), is_local_(is_local) {
    if (is_local) DeviceLink::refuse_offer_at_close(*channel);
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

  // Returns a Send for `tensor`, ready to start. It packs a tensor that is not plain, and queues a
  // CUDA tensor's copies.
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
    // Hold the storage, not the tensor: Megatron swaps a tensor's .data right after isend.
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

  // Implements Channel.empty(). `like` has no elements, and gives the dtype and the device.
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

  // Has the janitor release `tensor` soon after the send is done, even if no further call comes.
  void release_after(const std::shared_ptr<Send>& send, std::weak_ptr<void> tensor) {
    const auto run = [weak = weak_from_this()]() -> Condition {
      if (const auto self = weak.lock()) without_gil([&] { self->channel->drop_finished(); });
      return nullptr;
    };
    Janitor::get().watch({[send] { return send->done.load(); }, std::move(tensor), run});
  }

  // Has the janitor deliver a receive once it is done, even if no further call comes.
  void deliver_later(const std::shared_ptr<BackgroundReceives::Entry>& entry) {
    const auto run = [weak = weak_from_this(), number = entry->number]() -> Condition {
      const auto self = weak.lock();
      if (!self) return nullptr;
      Condition later = self->background.try_to_deliver(number);
      without_gil([&] { self->channel->drop_finished(); });
      return later;
    };
    const auto is_done = [receive = entry->operation()] { return receive->done.load(); };
    Janitor::get().watch({is_done, background.add(entry), run, !entry->is_dropped});
  }

  // Prepares for CUDA tensors. `gpu` was current in connect(), or is -1. `on_route` is called once,
  // with the route of the CUDA tensors that we send, and whether IPC was to be expected.
  void expect_cuda(int gpu, py::object on_route) {
    connecting_gpu_ = gpu;
    on_route_ = std::move(on_route);
  }

  // Returns the GPU for a CUDA tensor that is received without `out`, or nothing if there is none.
  std::optional<at::Device> receiving_device() const {
    const int known = device_ ? int{device_->device.index()} : connecting_gpu_;
    const int index = Callbacks::cuda.attr("receiving_device")(known).cast<int>();
    return index < 0 ? std::nullopt : std::optional(cuda_device(index));
  }

  // Returns the GPU that this channel uses, or the CPU before its first CUDA tensor.
  at::Device device() const { return device_ ? device_->device : at::kCPU; }

  // Returns the channel's CUDA state. The first call creates it, on `device`.
  DevicePath& device_path(at::Device device) {
    if (!device_) {
      // Creating it runs Python code, which can release the GIL. The mutex prevents a second one.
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
    background.deliver_all(deadline);
    const std::shared_ptr<DeviceLink> link = device_ ? device_->link : nullptr;
    const WithoutGil unlocked;
    try {
      // A close at exit or on a drop has a short deadline, and leaves GPU memory to the process.
      const bool frees_memory = deadline.seconds() > kLastChanceSeconds;
      if (link) link->close(deadline, frees_memory);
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
  BackgroundReceives background;

 private:
  // Logs the CUDA route, and warns if it is slow. This comes before the send, so that no tensor is
  // lost if warnings are errors.
  void report_route(const DevicePath& gpu, std::size_t size) {
    const auto route = without_gil([&] { return gpu.link->newly_settled_route(); });
    if (route && on_route_) on_route_(*route, is_local_);
    if (is_local_ && size > channel->pool_bytes()) {
      Callbacks::cuda.attr("warn_of_large_tensor")(bytes_text(size),
                                                   bytes_text(channel->pool_bytes()));
    }
  }

  // Returns a tensor in the pool if that has room, and otherwise an ordinary tensor.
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
