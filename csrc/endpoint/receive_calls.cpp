// An endpoint's receives, as its callers see them.

#include "endpoint/receiving.h"

namespace shm_tensor {
namespace {

std::shared_ptr<Receive> make_receive(const Subject& subject) {
  auto receive = std::make_shared<Receive>();
  static_cast<Subject&>(*receive) = subject;
  return receive;
}

class ReceiveWork final : public Work {
 public:
  ReceiveWork(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<Receiving> receiving)
      : endpoint_(std::move(endpoint)), receiving_(std::move(receiving)) {
    if (receiving_->is_for_gpu) deliver_later(false);
  }

  // Leaves the delivery to the janitor, if it is still to be done.
  ~ReceiveWork() override {
    if (endpoint_->channel->in_forked_child() || !receiving_->is_unfinished()) return;
    deliver_later(true);
    if (!receiving_->operation->done) return;
    interpreter::without_gil([this] { endpoint_->background.try_to_deliver(*receiving_); });
  }

  at::Tensor wait(const Deadline& deadline) override {
    const ProfiledRange range = receiving_->profile("wait_recv");
    receiving_->wait(deadline);
    return receiving_->result;
  }

  bool is_completed() override { return receiving_->is_completed(); }
  bool withdraw() override { return receiving_->withdraw(); }
  bool settle() override { return receiving_->operation->done && (wait(Deadline(0)), true); }
  Receive::Place place() const override { return receiving_->operation->place; }

 private:
  // Has the janitor deliver the receive once it is done, even if no further call comes.
  void deliver_later(bool is_dropped) const {
    const auto run = [weak = std::weak_ptr(endpoint_),
                      receive = std::weak_ptr(receiving_)]() -> Condition {
      const auto endpoint = weak.lock();
      const auto receiving = receive.lock();
      if (!endpoint || !receiving) return nullptr;
      Condition later = endpoint->background.try_to_deliver(*receiving);
      endpoint->channel->drop_finished();
      return later;
    };
    const auto is_done = [receive = receiving_->operation] { return receive->done.load(); };
    janitor::watch({is_done, endpoint_->background.add(receiving_, is_dropped), run, !is_dropped});
  }

  const std::shared_ptr<Endpoint> endpoint_;
  const std::shared_ptr<Receiving> receiving_;
};

}  // namespace

std::exception_ptr Endpoint::recv(const Subject& subject, const at::Tensor& out,
                                  const Deadline& deadline, at::Tensor& result) {
  check_open(kReceiving, subject);
  Receiving receiving(*this, make_receive(subject), out);
  const ProfiledRange range = receiving.profile("recv");
  std::exception_ptr late_interrupt = receiving.run(deadline);
  result = std::move(receiving.result);
  return late_interrupt;
}

WorkPtr Endpoint::irecv(const Subject& subject, const at::Tensor& out, Posting posting) {
  check_open(kReceiving, subject);
  auto receiving = std::make_shared<Receiving>(*this, make_receive(subject), out);
  receiving->operation->place = std::move(posting.place);
  receiving->operation->claim = std::move(posting.claim);
  const ProfiledRange range = receiving->profile("irecv");
  receiving->start(std::move(posting.origin));
  return std::make_shared<ReceiveWork>(shared_from_this(), std::move(receiving));
}

at::Tensor Endpoint::try_recv(const Subject& subject) {
  check_open(kReceiving, subject);
  const bool host_only = is_capturing();
  std::shared_ptr<Receive> receive;
  try {
    receive = channel->try_receive(subject, Deadline(timeout), host_only);
  } catch (const Error& error) {
    if (host_only && error.fault() == Fault::kInvalid) refuse_capture();
    throw;
  }
  if (!receive) {
    if (!background.is_empty())
      background.deliver_before(background.next_number(), -1, Deadline(0.001));
    return {};
  }
  Receiving receiving(*this, std::move(receive), {});
  const ProfiledRange range = receiving.profile("try_recv");
  receiving.deliver_or_give_back(interruptible(timeout));
  return std::move(receiving.result);
}

}  // namespace shm_tensor
