#include "process.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <thread>

namespace stand_in {
namespace {

thread_local Process* entered = nullptr;

std::string variable(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

Process& real_process() {
  static const pid_t pid = ::getpid();
  if (pid != ::getpid()) violation("fork", "CUDA does not work in a forked child");
  static Process* const process = [] {
    auto* const made = new Process;
    made->has_one_queue = variable("CUDA_DEVICE_MAX_CONNECTIONS", "8") == "1";
    return made;
  }();
  return *process;
}

Stream& add_stream(Context& context) {
  const bool shares = context.process->has_one_queue && !context.streams.empty();
  auto queue = shares ? context.streams.front().queue : std::make_shared<Queue>();
  return context.streams.emplace_back(Stream{&context, std::move(queue)});
}

Context& context_for(const char* name, Call::Api api) {
  Context*& current = this_thread().contexts.back();
  if (current == nullptr && api == Call::kDriver) violation(name, "no context is current");
  if (current == nullptr) current = &current_process().context(0);
  return *current;
}

}  // namespace

Lock lock_all() {
  static auto* const mutex = new std::mutex;
  return Lock(*mutex);
}

void violation(const char* call, const char* rule) {
  std::fprintf(stderr, "CUDA stand-in: %s: %s\n", call, rule);
  std::abort();
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

Process& current_process() {
  if (const Context* const context = this_thread().contexts.back()) return *context->process;
  return entered != nullptr ? *entered : real_process();
}

Process& enter_new_process() {
  static auto* const processes = new std::list<Process>;
  enter(processes->emplace_back());
  return *entered;
}

void enter(Process& process) { entered = &process; }

const std::vector<int>& visible_gpus() {
  static const auto* const gpus = [] {
    auto* const numbers = new std::vector<int>;
    std::istringstream list(variable("CUDA_VISIBLE_DEVICES", "0,1,2,3"));
    for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < kGpus; list.ignore())
      numbers->push_back(gpu);
    return numbers;
  }();
  return *gpus;
}

Context& Process::context(int ordinal) {
  std::unique_ptr<Context>& made = contexts.at(ordinal);
  if (!made) {
    made = std::make_unique<Context>(Context{this, ordinal});
    add_stream(*made);
  }
  return *made;
}

Call::Call(const char* its_name, Api api)
    : name(its_name),
      is_strict(api == kDriver),
      lock_(lock_all()),
      context(context_for(name, api)) {
  ++context.process->calls[name];
}

int Call::injected_failure() const {
  for (const char* key : {"*", name}) {
    const auto found = context.process->failures.find(key);
    if (found == context.process->failures.end() || found->second.times == 0) continue;
    if (found->second.times > 0) --found->second.times;
    return found->second.code;
  }
  return kSuccess;
}

bool Call::breaks_capture() const {
  const CaptureMode mode = this_thread().capture_mode;
  bool breaks = false;
  for (const auto& each : context.process->contexts) {
    if (!each || mode == kRelaxed) continue;
    for (const Stream& stream : each->streams) {
      Capture* const capture = stream.capture.get();
      if (capture == nullptr || capture->mode == kRelaxed) continue;
      if (capture->thread == &this_thread() || (capture->mode == kGlobal && mode == kGlobal)) {
        breaks = capture->is_invalid = true;
      }
    }
  }
  return breaks;
}

Stream& Call::stream(void* handle) const {
  // 0 to 2 are CUDA's names for a default stream.
  const bool is_default = reinterpret_cast<std::uintptr_t>(handle) <= 2;
  Stream& found = is_default ? context.streams.front() : *static_cast<Stream*>(handle);
  require(found.context->process == context.process, "the stream is another process's");
  require(!is_strict || found.context == &context, "the stream is another context's");
  return found;
}

Stream& Call::new_stream() const { return add_stream(context); }

void Call::await(const Mark& mark) {
  // A copy, as other threads may queue more meanwhile.
  for (const Mark goal{mark.queue, mark.position}; !goal.try_to_pass(); lock_.lock()) {
    lock_.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void Call::await_context() {
  for (const Stream& each : context.streams) await(each.last);
}

}  // namespace stand_in
