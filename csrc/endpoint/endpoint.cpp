// An endpoint's states, and its memory.

#include "endpoint/endpoint.h"

#include <unistd.h>

#include <cstdlib>

#include "os/finally.h"
#include "trace/tracer.h"

namespace shm_tensor {
namespace {

struct ExitStatus {
  std::atomic<bool> has_lost_tensors{false};
};

}  // namespace

bool is_failing_at_exit() { return per_process<ExitStatus>().has_lost_tensors; }

void fail_at_exit() {
  if (per_process<ExitStatus>().has_lost_tensors.exchange(true)) return;
  const auto fail = [](int status, void*) {
    if (status != 0 || !is_failing_at_exit()) return;
    std::fputs("shm_tensor: exiting with status 1, because tensors were not sent\n", stderr);
    std::fflush(nullptr);
    ::_exit(1);
  };
  ::on_exit(fail, nullptr);  // Python's atexit cannot change the status.
}

Endpoint::Endpoint(const ChannelOptions& options, double seconds, const std::string& name,
                   std::string title)
    : channel(std::make_shared<Channel>(options)),
      timeout(seconds),
      title_(std::move(title)),
      trace_(std::make_shared<trace::ChannelTrace>(channel, name)) {
  channel->set_observer(trace_);
  trace::Tracer::get().add(trace_);
}

Endpoint::~Endpoint() {
  if (!is_open()) return;
  try {
    interpreter::without_gil([this] { close(std::min(timeout, kLastChanceSeconds), 0, false); });
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shm_tensor: %s\n", error.what());
    fail_at_exit();
  }
}

void Endpoint::attach(std::unique_ptr<Transport> transport, bool verify, const std::string& id,
                      const std::string& transport_name, int gpu) {
  connecting_gpu_ = gpu;
  trace_->name_connection(id, transport_name);
  // First, so that it cannot replace the handler of a link that another thread opens.
  DeviceLink::refuse_offer_at_close(*channel);
  channel->attach(std::move(transport), verify);
  State connecting = State::kConnecting;
  state_.compare_exchange_strong(connecting, State::kOpen);
}

void Endpoint::check_open(const char* doing, const Subject& subject) const {
  if (state_ >= State::kClosing) throw channel->explain(doing, subject, closed_error());
}

// Returns whether this call is the one that closes.
bool Endpoint::begin_closing() {
  for (State state = state_; is_open(); state = state_) {
    if (state >= State::kClosing || !state_.compare_exchange_strong(state, State::kClosing))
      continue;
    closer_ = std::this_thread::get_id();
    return true;
  }
  return false;
}

void Endpoint::finish_closing(const Deadline& deadline, bool is_exit) {
  channel->abort();  // Unless it is closed.
  if (const auto open = link(); open && !is_exit) open->free_memory(deadline);
  state_ = State::kClosed;
}

void Endpoint::close(double seconds, double handshake_seconds, bool is_exit) {
  if (!begin_closing()) {
    // A signal handler may call it on the closing thread itself.
    if (channel->in_forked_child() || closer_ == std::this_thread::get_id()) return;
    const Deadline deadline = interruptible(seconds);
    if (poll_until(deadline, [this] { return state_ == State::kClosed; })) return;
    throw channel->explain(
        "", {kConnectTag},
        timeout_error(deadline, {Fault::kTimeout, "another thread is still closing the channel"}));
  }
  double seconds_to_free = 0;
  const Finally finish{[&] { finish_closing(Deadline(seconds_to_free), is_exit); }};
  try {
    if (handshake_seconds > 0) channel->wait_connected(interruptible(handshake_seconds));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it matters only if sends are queued.
  }
  const Deadline deadline = interruptible(channel->has_connected() ? seconds : 0);
  background.deliver_all(deadline);
  if (const auto open = link()) open->close(deadline);
  channel->close(deadline);
  seconds_to_free = std::min(deadline.seconds_left() / 2, kLastChanceSeconds);
}

void Endpoint::abort() {
  if (begin_closing()) finish_closing(Deadline(0), false);
}

DevicePath& Endpoint::device_path(at::Device device) {
  const std::lock_guard lock(device_mutex_);
  if (!own_device_) device_ = (own_device_ = std::make_unique<DevicePath>(channel, device)).get();
  return *own_device_;
}

std::shared_ptr<DeviceLink> Endpoint::link() const {
  return device_ != nullptr ? device_path()->link_if_open() : nullptr;
}

std::optional<at::Device> Endpoint::receiving_device() const {
  const int known =
      device_ != nullptr ? int{device_path()->device.index()} : connecting_gpu_.load();
  const int index = interpreter::receiving_device(known);
  if (index < 0) return std::nullopt;
  return at::Device(at::kCUDA, static_cast<at::DeviceIndex>(index));
}

std::optional<std::string> Endpoint::cuda_route() {
  return device_ != nullptr ? std::optional(device_path()->link().route()) : std::nullopt;
}

at::Tensor Endpoint::empty(const std::vector<std::int64_t>& shape, const at::Tensor& like) {
  check_tensor(like, "the tensor asked for");
  const Descriptor descriptor = describe(like.scalar_type(), shape);
  if (const std::size_t size = descriptor.tensor_bytes(); size > channel->pool_bytes()) {
    throw Error(Fault::kInvalid,
                "a tensor of " + bytes_text(size) + " does not fit the pool of " +
                    bytes_text(channel->pool_bytes()),
                "Pass a larger pool_bytes, or send an ordinary tensor");
  }
  if (like.is_cuda()) refuse_capture();
  return allocate(descriptor, like.device());
}

// Returns a tensor in the pool if that has room, and otherwise an ordinary tensor.
at::Tensor Endpoint::allocate(const Descriptor& descriptor, at::Device device) {
  const std::size_t size = descriptor.tensor_bytes();
  if (!channel->has_connected()) return allocate_tensor(descriptor, device);
  Buffer bytes;
  if (device.is_cpu()) {
    bytes = channel->allocate(size);
  } else if (DevicePath& gpu = device_path(device); gpu.device == device) {
    bytes = gpu.link().allocate(size, gpu.current_stream());
  }
  if (bytes) return wrap(std::move(bytes), descriptor, device, channel.get());
  channel->count(&Stats::pool_misses);
  return allocate_tensor(descriptor, device);
}

}  // namespace shm_tensor
