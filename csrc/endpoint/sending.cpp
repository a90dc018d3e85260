// An endpoint's sends.

#include <ATen/ops/empty.h>

#include "endpoint/endpoint.h"
#include "endpoint/pin.h"

namespace shm_tensor {
namespace {

// Queues the download of a plain CUDA tensor for a channel that is still connecting, and makes
// `send` carry the result.
//
// Queued after the handshake, it could sit behind the caller's next collective, which waits for the
// peer, which waits for this tensor.
void download_early(Send& send, const at::Tensor& tensor, const TorchGpu& gpu) {
  send.descriptor.placement = Placement::kDeviceStaged;
  const std::size_t size = tensor.nbytes();
  if (size == 0) return;
  // Use torch's pinned allocator, which caches. Freeing pinned memory waits for the whole GPU.
  const auto host = std::make_shared<at::Tensor>(at::empty(
      {static_cast<std::int64_t>(size)}, at::TensorOptions(at::kByte).pinned_memory(true)));
  auto* const bytes = static_cast<std::byte*>(host->mutable_data_ptr());
  const auto copied = std::make_shared<cuda::Event>(gpu.gpu, false);
  gpu.gpu->download(bytes, device_address(tensor), size, gpu.current_stream());
  copied->record(gpu.current_stream());
  send.data = bytes;
  send.bytes_ready = [copied, size] { return copied->reached() ? size : 0; };
  // Leaks the host memory if the copy into it is still queued, as for a withdrawn send.
  send.keepalive = Buffer(bytes, [host, copied, guard = ForkGuard()](std::byte*) {
    try {
      if (!guard.in_child() && !copied->reached()) cuda::keep_until_exit(host);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken context copies nothing more.
    }
  });
}

}  // namespace

class Endpoint::SendWork final : public Work {
 public:
  // Packs a tensor that is not plain, and queues a CUDA tensor's copies.
  SendWork(std::shared_ptr<Endpoint> owner, const at::Tensor& tensor, const Subject& subject,
           bool is_blocking)
      : endpoint_(std::move(owner)), channel_(*endpoint_->channel) {
    check_tensor(tensor, "t");
    static_cast<Subject&>(*send) = subject;
    send->descriptor = describe(tensor);
    send->descriptor.tensor_bytes();  // Throws past the limits.
    range.emplace(endpoint_->profile(is_blocking ? "send" : "isend", subject, &send->descriptor));
    endpoint_->check_open(kSending, subject);
    if (tensor.is_cuda()) refuse_capture();
    stream_ = StartingStream(tensor.device());
    DevicePath* const gpu = tensor.is_cuda() ? &endpoint_->device_path(tensor.device()) : nullptr;
    const at::Device device = gpu != nullptr ? gpu->device : at::kCPU;
    is_handed_over = can_hand_over(tensor, &channel_);
    at::Tensor packed;
    if (!is_plain(tensor) || tensor.device() != device) {
      // Straight into the pool if it fits, so that this is the only copy.
      packed = endpoint_->allocate(send->descriptor, device);
      copy_values(packed, tensor);
      channel_.count(&Stats::copies);
    }
    const at::Tensor& source = packed.defined() ? packed : tensor;
    send->may_hand_over = is_handed_over || packed.defined();
    // Hold the storage, not the tensor: Megatron swaps a tensor's .data right after isend.
    send->keepalive = std::make_shared<Pin>(source.storage());
    if (gpu != nullptr) {
      prepare_on(*gpu, source, is_blocking);
    } else {
      send->data = static_cast<const std::byte*>(source.const_data_ptr());
    }
  }

  at::Tensor wait(const Deadline& deadline) override {
    if (stream_.is_cuda()) refuse_capture();
    const ProfiledRange waiting = endpoint_->profile("wait_send", *send, &send->descriptor);
    channel_.wait(send, deadline);
    // Nothing else keeps a forward-only step from filling the pool, and then staging its tensors.
    if (loan_ != 0 && send->step.is_forward_only())
      endpoint_->link()->await_room(*send, loan_, deadline);
    stream_.make_current_stream_follow();
    return {};
  }

  bool is_completed() override {
    if (!channel_.test(*send) || send->is_withdrawn) return false;
    if (send->error) channel_.wait(send, Deadline(0));  // Throws it.
    return true;
  }

  bool withdraw() override { return channel_.withdraw(send); }
  bool settle() override { return channel_.settle(send); }

  const std::shared_ptr<Send> send = std::make_shared<Send>();
  std::optional<ProfiledRange> range;  // Of the call that starts it.
  bool is_handed_over = false;

 private:
  void prepare_on(DevicePath& gpu, const at::Tensor& tensor, bool is_blocking) {
    record_use(tensor);
    if (!channel_.has_connected()) {
      if (tensor.numel() > 0) channel_.count(&Stats::copies);
      return download_early(*send, tensor, gpu);
    }
    // These come before the send starts, so that no tensor is lost if warnings are errors.
    if (const auto route = gpu.link().newly_settled_route())
      interpreter::report_route(endpoint_->title_, *route, gpu.expects_ipc());
    const auto warn = [&](const std::string& what) {
      if (!gpu.expects_ipc() || endpoint_->has_warned_of_pool_.exchange(true)) return;
      interpreter::warn_of_staging(what + " the pool of " + bytes_text(channel_.pool_bytes()) +
                                   ". Raise pool_bytes");
    };
    if (tensor.nbytes() > channel_.pool_bytes())
      warn("a tensor of " + bytes_text(tensor.nbytes()) + " does not fit");
    const auto prepared =
        gpu.link().prepare(send, device_address(tensor), gpu.current_stream(), is_blocking);
    if (prepared.found_pool_full) warn("the tensors in flight have filled");
    loan_ = prepared.loan;
  }

  const std::shared_ptr<Endpoint> endpoint_;
  Channel& channel_;
  StartingStream stream_;
  std::uint64_t loan_ = 0;
};

std::exception_ptr Endpoint::send(const at::Tensor& tensor, const Subject& subject) {
  const SendWork work(shared_from_this(), tensor, subject, true);
  std::exception_ptr late_interrupt = channel->run(work.send, interruptible(timeout));
  if (work.is_handed_over) mark_handed_over(tensor);
  return late_interrupt;
}

WorkPtr Endpoint::isend(const at::Tensor& tensor, const Subject& subject) {
  const auto work = std::make_shared<SendWork>(shared_from_this(), tensor, subject, false);
  const std::weak_ptr<void> held = work->send->keepalive;
  channel->start(work->send);
  if (work->is_handed_over) mark_handed_over(tensor);
  work->range.reset();
  if (held.expired()) return work;
  // The janitor releases the tensor soon after the send is done, even if no further call comes.
  const auto release = [weak = std::weak_ptr(channel)]() -> Condition {
    if (const auto open = weak.lock()) open->drop_finished();
    return nullptr;
  };
  janitor::watch({[send = work->send] { return send->done.load(); }, held, release});
  return work;
}

}  // namespace shm_tensor
