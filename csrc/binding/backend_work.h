#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "binding/python.h"

// The c10d::Work objects that the backend returns. Torch calls them with or without the GIL.
namespace shm_tensor::binding {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// A reference to a Python object that any thread may drop, also while the interpreter ends.
class PythonRef {
 public:
  explicit PythonRef(py::object object) : object_(object.release()) {}
  PythonRef(const PythonRef&) = delete;
  PythonRef& operator=(const PythonRef&) = delete;
  ~PythonRef() {
    if (Py_IsInitialized() == 0) return;
    const WithGil gil;
    object_.dec_ref();
  }

  const py::handle* operator->() const { return &object_; }

 private:
  py::handle object_;
};

// A send or receive, which a Transfer of the Python package carries out.
class TransferWork final : public c10d::Work {
 public:
  TransferWork(int rank, c10d::OpType type, const char* title,
               const std::vector<at::Tensor>& tensors, py::object transfer)
      : Work(rank, type, title, tensors), transfer_(std::move(transfer)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    {
      const WithGil gil;
      try {
        const double seconds = std::chrono::duration<double>(timeout).count();
        transfer_->attr("wait")(timeout == kNoTimeout ? py::object(py::none())
                                                      : py::float_(seconds));
      } catch (const py::error_already_set& error) {
        // Keep only the text: the exception's traceback would keep this object alive.
        finish(std::make_exception_ptr(std::runtime_error(py::str(error.value()))));
        throw;
      }
    }
    finish();
    synchronize();
    return true;
  }

  bool isCompleted() override {
    const WithGil gil;
    return transfer_->attr("is_completed")().cast<bool>();
  }

  int sourceRank() const override {
    const WithGil gil;
    return transfer_->attr("source_rank")().cast<int>();
  }

 private:
  PythonRef transfer_;
};

// Everything that was started between startCoalescing() and endCoalescing().
class CoalescedWork final : public c10d::Work {
 public:
  CoalescedWork(int rank, std::vector<WorkPtr> works)
      : Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    for (const WorkPtr& work : works_) work->wait(timeout);
    return true;
  }

  bool isCompleted() override {
    return std::all_of(works_.begin(), works_.end(),
                       [](auto& work) { return work->isCompleted(); });
  }

  bool isSuccess() const override {
    return std::all_of(works_.begin(), works_.end(), [](auto& work) { return work->isSuccess(); });
  }

 private:
  std::vector<WorkPtr> works_;
};

}  // namespace shm_tensor::binding
