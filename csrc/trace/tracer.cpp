#include "trace/tracer.h"

#include <algorithm>
#include <cstdio>
#include <map>

#include "os/thread.h"
#include "trace/json.h"

namespace shm_tensor::trace {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kRequestPollInterval{500};
constexpr milliseconds kDumpTimeout{1000};
constexpr milliseconds kStackTimeout{100};
constexpr std::size_t kClosedChannelsKept = 32;

struct ReasonRules {
  const char* name;
  // Limits the rate, since a program may poll by timeouts. An earlier dump is deferred.
  milliseconds least_gap;
  bool asks_neighbours;
};
constexpr ReasonRules kRules[] = {
    {"neighbour", milliseconds(100), true},  {"request", milliseconds(0), true},
    {"dump", milliseconds(0), true},         {"exit", milliseconds(0), false},
    {"peer_lost", milliseconds(1000), true}, {"timeout", milliseconds(1000), true},
};

std::size_t index_of(Reason reason) { return static_cast<std::size_t>(reason); }

// Returns each rank's channels as JSON. A process is one rank, unless it passes `rank=` itself.
std::map<std::int64_t, std::string> by_rank(
    const std::vector<std::shared_ptr<ChannelTrace>>& channels) {
  std::map<std::int64_t, std::string> texts;
  for (const auto& channel : channels) {
    std::string& text = texts[channel->rank()];
    text += (text.empty() ? "\n" : ",\n") + channel->to_json();
  }
  return texts;
}

}  // namespace

void Tracer::add(std::shared_ptr<ChannelTrace> channel) {
  const Lock lock(mutex_);
  const auto is_closed = std::mem_fn(&ChannelTrace::is_closed);
  const std::size_t closed = std::count_if(channels_.begin(), channels_.end(), is_closed);
  if (closed >= kClosedChannelsKept) {
    channels_.erase(std::find_if(channels_.begin(), channels_.end(), is_closed));
  }
  channels_.push_back(std::move(channel));
}

void Tracer::configure(Settings settings) {
  const Lock lock(mutex_);
  try {
    if (!settings_) std::thread([this] { run(); }).detach();
    settings_ = std::move(settings);
    changed_.notify_all();
  } catch (const std::system_error& error) {
    std::fprintf(stderr, "shm_tensor: no records will be written: %s\n", error.what());
  }
}

void Tracer::schedule(Reason reason) {
  if (!settings_) return;
  if (!std::exchange(wanted_[index_of(reason)], true)) changed_.notify_all();
}

void Tracer::start_dump(Reason reason) {
  const Lock lock(mutex_);
  schedule(reason);
}

// Requests are numbered by the clock and only rise, so each passes a rank once, even in a ring.
void Tracer::pass_on(std::uint64_t request) {
  const Lock lock(mutex_);
  if (request <= latest_request_) return;
  latest_request_ = request;
  schedule(Reason::kNeighbour);
}

std::optional<std::string> Tracer::dump(Reason reason) {
  Lock lock(mutex_);
  if (!settings_) return std::nullopt;
  schedule(reason);
  const Clock::time_point now = Clock::now();
  // If the rate limit defers a new dump, wait only for the one under way.
  const std::uint64_t awaited = begun_ + (now >= not_before_[index_of(reason)] ? 1 : 0);
  const Clock::time_point limit = busy_since_.value_or(now) + kDumpTimeout;
  const bool is_done = changed_.wait_until(lock, limit, [&] { return finished_ >= awaited; });
  return is_done ? last_file_ : std::nullopt;
}

// Returns the reason for a dump if one is due. That dump serves all pending reasons.
std::optional<Reason> Tracer::take_due_reason() {
  const Clock::time_point now = Clock::now();
  bool is_due = false;
  for (std::size_t i = 0; i < kReasons; ++i) is_due |= wanted_[i] && now >= not_before_[i];
  std::optional<Reason> reason;
  for (std::size_t i = 0; is_due && i < kReasons; ++i) {
    if (!std::exchange(wanted_[i], false)) continue;
    not_before_[i] = now + kRules[i].least_gap;
    reason = static_cast<Reason>(i);
  }
  return reason;
}

// The thread's loop: polls the folder for a request, and writes the dumps that are due.
void Tracer::run() {
  block_signals_and_name_thread("shm_tensor dump");
  Channel::mark_background_thread();
  Lock lock(mutex_);
  std::optional<TraceFolder> folder;
  Clock::time_point next_look;
  while (true) {
    const std::string path = settings_ ? settings_->folder : "";
    if (!folder || folder->path() != path || Clock::now() >= next_look) {
      busy_since_ = Clock::now();
      lock.unlock();
      if (!folder || folder->path() != path) folder.emplace(path);
      const bool is_asked = folder->has_request();
      lock.lock();
      busy_since_.reset();
      if (is_asked) schedule(Reason::kRequest);
      next_look = Clock::now() + kRequestPollInterval;
    } else if (const auto reason = take_due_reason()) {
      write(lock, *reason, *folder);
    } else {
      Clock::time_point wake = next_look;
      for (std::size_t i = 0; i < kReasons; ++i) {
        if (wanted_[i]) wake = std::min(wake, not_before_[i]);
      }
      changed_.wait_until(lock, wake);
    }
  }
}

// Writes one dump, and passes the request on to the neighbours. It unlocks `lock` meanwhile. A
// failure is printed, not thrown.
void Tracer::write(Lock& lock, Reason reason, TraceFolder& folder) {
  const ReasonRules& rules = kRules[index_of(reason)];
  ++begun_;
  busy_since_ = Clock::now();
  if (rules.asks_neighbours && reason != Reason::kNeighbour) {
    latest_request_ = std::max<std::uint64_t>(latest_request_ + 1, wall_clock_now());
  }
  const std::uint64_t request = latest_request_;
  const Settings settings = settings_.value_or(Settings());
  const auto channels = channels_;
  std::optional<std::string> file;
  std::string failure;
  try {
    lock.unlock();
    // Ask the neighbours first, since the launcher may soon end them.
    bool has_unreachable_peer = false;
    for (const auto& channel : channels) {
      if (rules.asks_neighbours) channel->request_dump(request);
      has_unreachable_peer |= channel->is_connecting();
    }
    const std::string written = std::to_string(wall_clock_now());
    const auto texts = by_rank(channels);
    lock.lock();
    // At exit keep the last dump's stack: it may show the cause, and the present one shows nothing.
    if (reason != Reason::kExit) last_stack_ = fetch_stack(lock);
    const std::string stack = last_stack_;
    lock.unlock();
    const std::string header = R"({"format":"shm-tensor records","version":)" +
                               std::to_string(kFormatVersion) + "," + settings.header +
                               R"(,"written":)" + written + R"(,"reason":)" + quote(rules.name) +
                               R"(,"stack":)" + stack + ",\n\"columns\":" + kColumns;
    for (const auto& [rank, text] : texts) {
      std::string content = header + ",\n\"rank\":" + std::to_string(rank);
      content.append(R"(,"channels":[)").append(text).append("]}\n");
      file = folder.write("rank-" + std::to_string(rank) + settings.file_suffix, content);
    }
    if (has_unreachable_peer && (reason == Reason::kTimeout || reason == Reason::kDump)) {
      folder.post_request();
    }
  } catch (const std::exception& error) {
    failure = error.what();
  }
  if (!failure.empty() && failure != last_failure_) {
    std::fprintf(stderr, "shm_tensor: no records: %s. Check SHM_TENSOR_TRACE_DIR\n",
                 failure.c_str());
  }
  last_failure_ = failure;
  if (!lock) lock.lock();
  last_file_ = std::move(file);
  busy_since_.reset();
  ++finished_;
  changed_.notify_all();
}

// Returns the main thread's Python stack as JSON, or "null" if the GIL is not free in time.
std::string Tracer::fetch_stack(Lock& lock) {
  stack_.reset();
  stack_is_wanted_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kStackTimeout, [this] { return stack_.has_value(); });
  stack_is_wanted_ = false;
  return stack_.value_or("null");
}

void Tracer::await_stack_request() {
  Lock lock(mutex_);
  while (!std::exchange(stack_is_wanted_, false)) changed_.wait_for(lock, std::chrono::hours(1));
}

void Tracer::give_stack(std::string stack) {
  const Lock lock(mutex_);
  stack_ = std::move(stack);
  changed_.notify_all();
}

}  // namespace shm_tensor::trace
