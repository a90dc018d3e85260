#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace shm_tensor {

namespace py = pybind11;

// Calls `take` to get the GIL, or sleeps for ever if the interpreter is shutting down.
//
// Python ends a daemon thread that asks for the GIL at that time by unwinding it, which aborts the
// process if a destructor is on the stack.
template <typename Take>
void take_gil_or_sleep(const Take& take) noexcept {
  try {
    take();
  } catch (...) {
    while (true) ::pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil_or_sleep([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

template <typename Action>
auto without_gil(const Action& action) {
  const WithoutGil unlocked;
  return action();
}

class WithGil {
 public:
  WithGil() {
    take_gil_or_sleep([this] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

using Unlocked = py::call_guard<WithoutGil>;

}  // namespace shm_tensor
