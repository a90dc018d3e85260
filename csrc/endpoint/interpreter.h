#pragma once

#include <functional>
#include <string>

// All that endpoints ask of Python. python/interpreter.cpp defines it.
//
// Endpoints are called without the GIL, and their threads may take it while they hold a mutex. A
// transfer on an open channel needs none of this, once the first CUDA tensor has set things up.
namespace shm_tensor::interpreter {

// Runs Python's signal handlers if this is the main thread, and throws what they raise.
void check_signals();
// Never returns on a daemon thread once Python is ending. Torch would take the GIL for it, and
// abort.
void stay_if_python_has_ended();
void with_gil(const std::function<void()>& action);
// Runs `action` with the GIL released, if this thread has it.
void without_gil(const std::function<void()>& action);

// These call the functions of the same names in _native/cuda.py.
int receiving_device(int known);
void empty_cache();
std::string built_for();
std::string why_no_checksum_kernel();
void report_route(const std::string& title, const std::string& route, bool expects_ipc);
void warn_of_staging(const std::string& reason);

}  // namespace shm_tensor::interpreter
