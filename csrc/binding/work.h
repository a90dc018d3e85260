#pragma once

#include <memory>

#include "binding/early_download.h"
#include "binding/receiving.h"

// What isend and irecv return.
namespace shm_tensor::binding {

class SendWork {
 public:
  SendWork(std::shared_ptr<Endpoint> endpoint, const at::Tensor& tensor, const Subject& subject,
           bool is_blocking)
      : endpoint_(std::move(endpoint)),
        send_(endpoint_->prepare_send(tensor, subject, is_blocking)),
        stream_(tensor.device()) {}

  SendWork(std::shared_ptr<Endpoint> endpoint, const std::shared_ptr<EarlyDownload>& download,
           const Subject& subject)
      : endpoint_(std::move(endpoint)), send_(EarlyDownload::make_send(download, subject)) {
    endpoint_->device_path(download->device);
    if (send_->data != nullptr) without_gil([&] { endpoint_->channel->count(&Stats::copies); });
  }

  void start() const {
    const std::weak_ptr<void> tensor = send_->keepalive;
    {
      const WithoutGil unlocked;
      endpoint_->channel->start(send_);
    }
    if (!tensor.expired()) endpoint_->release_after(send_, tensor);
  }

  void run() const {
    raise_later(without_gil(
        [&] { return endpoint_->channel->run(send_, interruptible(endpoint_->timeout)); }));
  }

  void wait(py::handle timeout) const {
    const Deadline deadline = interruptible(to_seconds(timeout, endpoint_->timeout));
    if (stream_.is_cuda()) refuse_capture();
    const ProfiledRange range = endpoint_->profile("wait_send", *send_, &send_->descriptor);
    const WithoutGil unlocked;
    endpoint_->channel->wait(send_, deadline);
    stream_.make_current_stream_follow();
  }

  bool is_completed() const {
    return without_gil([&] { return endpoint_->channel->test(*send_); });
  }

  bool withdraw() const {
    return without_gil([&] { return endpoint_->channel->withdraw(send_); });
  }

  bool is_committed() const {
    return without_gil([&] { return endpoint_->channel->is_committed(send_); });
  }

 private:
  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<Send> send_;
  StartingStream stream_;
};

class ReceiveWork {
 public:
  ReceiveWork(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<Receiving> receiving)
      : endpoint_(std::move(endpoint)), receiving_(std::move(receiving)) {
    const ProfiledRange range = receiving_->profile("irecv");
    receiving_->start();
    if (receiving_->has_side_copy()) endpoint_->deliver_later(receiving_);
  }
  ReceiveWork(const ReceiveWork&) = delete;
  ReceiveWork& operator=(const ReceiveWork&) = delete;

  // Leaves the delivery to the janitor, if it is still to be done.
  ~ReceiveWork() {
    if (endpoint_->channel->in_forked_child() || !receiving_->drop()) return;
    endpoint_->deliver_later(receiving_);
    if (receiving_->operation()->done) endpoint_->background.try_to_deliver(receiving_->number);
  }

  py::object wait(py::handle timeout) const {
    const ProfiledRange range = receiving_->profile("wait_recv");
    return receiving_->wait(timeout);
  }
  bool is_completed() const { return receiving_->is_completed(); }
  bool withdraw() const { return receiving_->withdraw(); }
  bool is_committed() const { return receiving_->settle() && !receiving_->operation()->error; }

 private:
  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<Receiving> receiving_;
};

}  // namespace shm_tensor::binding
