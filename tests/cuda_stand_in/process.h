#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "queue.h"

// A stand-in for CUDA, which holds its caller to the rules in cuda.h. It is no GPU.
// docs/development.md says what it can and cannot show.
namespace stand_in {

constexpr int kGpus = 4;

enum Code : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kNotReady = 600,
  kIllegalAddress = 700,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureIsolation = 905,
  kCapturedEvent = 907,
};

enum CaptureMode : int { kGlobal, kThreadLocal, kRelaxed };

struct Process;
struct Context;

struct Capture {
  CaptureMode mode;
  const void* thread;
  bool is_invalid = false;
};

struct Stream {
  Context* context;
  std::shared_ptr<Queue> queue;
  Mark last;
  std::unique_ptr<Capture> capture;

  // Captured work never runs.
  void push(Step step) {
    if (!capture) last = {queue, queue->push(std::move(step))};
  }
};

struct Context {
  Process* process;
  int ordinal;
  std::list<Stream> streams;  // The first is the default stream.
};

// What CUDA keeps for each process. The native tests make one for each rank.
struct Process {
  struct Failure {
    int code;
    int times;  // Negative for always.
  };

  bool has_one_queue = false;
  bool has_peer_access = true;
  bool maps_the_wrong_memory = false;
  // Whether recording a peer's event frees the streams that wait for it. CUDA does not say.
  bool records_imported_events = true;
  std::map<std::string, Failure> failures;  // By the call's name. "*" is a sticky error.
  std::map<std::string, int> calls;
  int allocations = 0;  // Of device and pinned memory, imports included.
  std::size_t device_bytes = 0;
  std::array<std::unique_ptr<Context>, kGpus> contexts;

  Context& context(int ordinal);
};

using Lock = std::unique_lock<std::mutex>;
// One lock guards all of the stand-in.
Lock lock_all();
// Ends the process, for what CUDA leaves undefined or the product must never do.
[[noreturn]] void violation(const char* call, const char* rule);

// The one that this thread is in: that of its context, or else the one it has entered.
Process& current_process();
// Makes a process that is never destroyed, and puts this thread in it.
Process& enter_new_process();
void enter(Process& process);
// The machine's number for each GPU that CUDA_VISIBLE_DEVICES leaves.
const std::vector<int>& visible_gpus();

struct ThreadState {
  std::vector<Context*> contexts{nullptr};
  CaptureMode capture_mode = kGlobal;
};
ThreadState& this_thread();

// One call into CUDA.
class Call {
 public:
  enum Api : std::uint8_t { kDriver, kRuntime };

  // The runtime makes a context if the thread has none. The driver needs one.
  Call(const char* name, Api api);

  // The error that a test has asked for, or 0.
  int injected_failure() const;
  // For a call that is unsafe during a capture: breaks those that forbid it, and says so.
  bool breaks_capture() const;
  void require(bool holds, const char* rule) const {
    if (!holds) violation(name, rule);
  }

  Stream& stream(void* handle) const;
  Stream& new_stream() const;
  // These let other threads in while they wait.
  void await(const Mark& mark);
  void await_context();

  const char* const name;
  // Only the product uses the driver, and only it is held to the stricter rules.
  const bool is_strict;

 private:
  Lock lock_;

 public:
  Context& context;
};

}  // namespace stand_in
