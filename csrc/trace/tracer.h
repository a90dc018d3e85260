#pragma once

#include <array>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "trace/channel_trace.h"
#include "trace/trace_folder.h"

namespace shm_tensor::trace {

// Why records are written. Of several at once, the last in this list is named.
enum class Reason : std::uint8_t { kNeighbour, kRequest, kDump, kExit, kPeerLost, kTimeout };

// Writes the records of this process's channels.
//
// A dedicated thread does it, which needs no GIL and is the only one to touch the file system. So a
// stuck rank still answers, and a stuck file system holds up no rank.
class Tracer {
 public:
  struct Settings {
    std::string folder;
    std::string file_suffix;  // After "rank-N".
    std::string header;       // JSON members that describe this process.
  };

  static Tracer& get() { return per_process<Tracer>(); }

  void add(std::shared_ptr<ChannelTrace> channel);
  // Sets where to write, and starts the thread. Nothing is written before this.
  void configure(Settings settings);

  void start_dump(Reason reason);
  // Starts a dump, and waits a second for it at most. Returns the file, if it was written by then.
  std::optional<std::string> dump(Reason reason);
  // Starts a dump for a neighbour, unless this request has already passed through here.
  void pass_on(std::uint64_t request);

  // For the Python thread that reads stacks: wait until one is wanted, and then supply it as JSON.
  void await_stack_request();
  void give_stack(std::string stack);

 private:
  static constexpr std::size_t kReasons = 6;
  using Lock = std::unique_lock<std::mutex>;

  void schedule(Reason reason);
  std::optional<Reason> take_due_reason();
  void run();
  void write(Lock& lock, Reason reason, TraceFolder& folder);
  std::string fetch_stack(Lock& lock);

  std::mutex mutex_;  // Never held while a channel's is taken.
  std::condition_variable changed_;
  std::vector<std::shared_ptr<ChannelTrace>> channels_;
  std::optional<Settings> settings_;
  std::array<bool, kReasons> wanted_{};
  std::array<Clock::time_point, kReasons> not_before_{};
  std::uint64_t latest_request_ = 0;
  std::uint64_t begun_ = 0;
  std::uint64_t finished_ = 0;
  std::optional<Clock::time_point> busy_since_;
  std::optional<std::string> last_file_;
  std::string last_failure_;
  bool stack_is_wanted_ = false;
  std::optional<std::string> stack_;
  std::string last_stack_ = "[]";
};

}  // namespace shm_tensor::trace
