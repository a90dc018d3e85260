#include "c10d/work.h"

#include "os/finally.h"

namespace shm_tensor {
namespace {

const char* title_of(c10d::OpType type) {
  if (type == c10d::OpType::RECVANYSOURCE) return "shm_tensor:recvAnySource";
  return type == c10d::OpType::SEND ? "shm_tensor:send" : "shm_tensor:recv";
}

}  // namespace

TransferWork::TransferWork(int rank, c10d::OpType type, std::shared_ptr<Peers> peers,
                           Endpoint* endpoint, int peer, const std::vector<at::Tensor>& tensors,
                           int tag)
    : Work(rank, type, is_profiling() ? title_of(type) : nullptr,
           is_profiling() ? std::optional(tensors) : std::nullopt),
      peers_(std::move(peers)),
      endpoint_(endpoint),
      transfer_{type == c10d::OpType::SEND, peer, tag},
      subject_{tag} {
  const at::Tensor& tensor = tensors.front();
  peers_->withdrawals.note_posted(transfer_);
  if (type == c10d::OpType::SEND) {
    if (endpoint->send_eagerly(tensor, subject_, true)) return;
    check_tensor(tensor, "the tensor");
    if (tensor.is_cuda()) refuse_capture();
  } else {
    if (endpoint != nullptr &&
        endpoint->receive_eagerly(tensor, subject_, true) == Channel::Eager::kDone)
      return;
    check_tensor(tensor, "the tensor");
    if (!tensor.is_contiguous())
      throw Error(Fault::kInvalid, "the tensor to receive into must be contiguous");
  }
  flat_ = as_flat(tensor);
  transfer_.number = peers_->withdrawals.next_number();
  work_ = post({});
}

WorkPtr TransferWork::post(Receive::Place place) const {
  if (opType_ == c10d::OpType::SEND) return endpoint_->isend(flat_, subject_);
  if (endpoint_ == nullptr) return peers_->receive_from_any(subject_.tag, flat_);
  return endpoint_->irecv(subject_, flat_, {std::move(place)});
}

WorkPtr TransferWork::post_again(const shm_tensor::Work& withdrawn) {
  if (const std::lock_guard lock(mutex_); withdrawal_ && withdrawal_->is_overtaken) {
    throw Error(Fault::kOther,
                "this transfer was withdrawn when its wait failed, and a later one with " +
                    subject_.text() + " has taken its place",
                "After a timeout, wait again before you post another with that tag");
  }
  peers_->withdrawals.note_posted(transfer_);
  WorkPtr work = post(withdrawn.place());
  WorkPtr replaced = work;
  const std::lock_guard lock(mutex_);
  work_.swap(replaced);
  withdrawal_.reset();
  is_withdrawn_ = false;
  return work;
}

WorkPtr TransferWork::current() const {
  const std::lock_guard lock(mutex_);
  return work_;
}

bool TransferWork::wait(std::chrono::milliseconds timeout) {
  if (WorkPtr work = current()) {
    try {
      const Finally leave{interpreter::stay_if_python_has_ended};
      if (is_withdrawn_) work = post_again(*work);
      await(*work, timeout);
    } catch (const std::exception& error) {
      // Keep only the text: a Python exception's traceback would keep this object alive.
      finish(std::make_exception_ptr(std::runtime_error(error.what())));
      throw;
    }
  }
  finish();
  synchronize();
  return true;
}

void TransferWork::await(shm_tensor::Work& work, std::chrono::milliseconds timeout) {
  const bool is_given = timeout != kNoTimeout;
  try {
    work.wait(interruptible(is_given ? std::chrono::duration<double>(timeout).count()
                                     : peers_->timeout.load()));
  } catch (const std::exception& failure) {
    // A caller that passes a timeout holds the Work, and may let a send finish.
    if (is_given && opType_ == c10d::OpType::SEND) throw;
    // A receive from any source is not held back for a withdrawn one.
    const bool has_rival = !transfer_.is_send && peers_->has_receive_from_any(subject_.tag, work);
    if (work.withdraw()) {
      const std::lock_guard lock(mutex_);
      withdrawal_ = peers_->withdrawals.add(transfer_, has_rival);
      is_withdrawn_ = true;
    }
    const auto* error = dynamic_cast<const Error*>(&failure);
    if (is_withdrawn_ || error == nullptr || error->fault() != Fault::kTimeout || !work.settle())
      throw;
  }
}

bool TransferWork::isCompleted() {
  bool is_completed = true;
  try {
    if (const WorkPtr work = current())
      interpreter::without_gil([&] { is_completed = !is_withdrawn_ && work->is_completed(); });
  } catch (const Error&) {
    finish(std::current_exception());
    throw;
  }
  return is_completed;
}

int TransferWork::sourceRank() const {
  TORCH_CHECK(opType_ != c10d::OpType::SEND, "a send has no source rank");
  return endpoint_ != nullptr ? transfer_.peer : current()->source();
}

}  // namespace shm_tensor
