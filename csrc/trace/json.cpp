#include "trace/json.h"

#include <cstdio>
#include <optional>
#include <utility>

namespace shm_tensor::trace {
namespace {

std::vector<std::string>& dtype_names() {
  static auto* const names = new std::vector<std::string>;  // The tracer's thread outlives exit().
  return *names;
}

class Row {
 public:
  Row(std::string& text, std::int64_t clock_offset) : text_(text), clock_offset_(clock_offset) {}

  Row& raw(const std::string& json) {
    text_ += std::exchange(separator_, ',');
    text_ += json;
    return *this;
  }
  Row& word(const std::string& text) { return raw(text.empty() ? "null" : quote(text)); }
  Row& flag(bool value) { return raw(value ? "true" : "false"); }
  Row& number(bool is_known, std::uint64_t value) {
    return raw(is_known ? std::to_string(value) : "null");
  }
  Row& number(std::optional<std::uint64_t> value) {
    return number(value.has_value(), value.value_or(0));
  }
  Row& time(Clock::time_point when) {
    const auto since_boot = std::chrono::nanoseconds(when.time_since_epoch()).count();
    return number(since_boot != 0, since_boot + clock_offset_);
  }
  Row& tensor(const Record& record) {
    if (!record.has_tensor) return raw("null,null,null");
    const Descriptor& tensor = record.tensor;
    std::string shape;
    for (const std::int64_t size : tensor.shape) {
      shape += (shape.empty() ? "" : ",") + std::to_string(size);
    }
    word(tensor.dtype < dtype_names().size() ? dtype_names()[tensor.dtype] : "");
    return raw("[" + shape + "]").number(true, tensor.tensor_bytes());
  }

 private:
  std::string& text_;
  std::int64_t clock_offset_;
  char separator_ = '[';
};

void append_row(std::string& text, const Record& record, std::int64_t clock_offset) {
  constexpr const char* kStates[] = {"posted", "waiting",   "polling",   "unasked", "timeout",
                                     "done",   "peer_lost", "withdrawn", "closed",  "failed"};
  constexpr const char* kRoutes[] = {"", "ring", "block", "pieces", "ipc", "staged"};
  const Label& label = record.label;
  Row(text, clock_offset)
      .word(record.direction == Direction::kSend ? "send" : "recv")
      .word(kStates[static_cast<int>(record.state)])
      .number(record.tag >= 0, record.tag)
      .tensor(record)
      .word(kRoutes[static_cast<int>(record.route)])
      .number(record.message > 0, record.message)
      .time(record.started)
      .time(record.wait_began)
      .time(record.finished)
      .number(label.stage())
      .word(label ? label.phase() : "")
      .number(label.chunk())
      .number(label.microbatch())
      .word(label.text())
      .flag(record.any_source)
      .flag(record.backlog_full)
      .word(record.error);
  text += ']';
}

// Returns the wall clock minus the steady clock, in nanoseconds. It takes the quickest of a few
// tries, since one can be interrupted.
std::int64_t clock_offset() {
  std::int64_t offset = 0;
  Clock::duration shortest = Clock::duration::max();
  for (int tries = 0; tries < 5; ++tries) {
    const Clock::time_point before = Clock::now();
    const std::int64_t wall = wall_clock_now();
    const Clock::duration took = Clock::now() - before;
    if (took >= shortest) continue;
    shortest = took;
    offset = wall - std::chrono::nanoseconds((before + took / 2).time_since_epoch()).count();
  }
  return offset;
}

}  // namespace

const char* const kColumns =
    R"(["direction","state","tag","dtype","shape","bytes","route","message","started",)"
    R"("wait_began","finished","stage","phase","chunk","microbatch","label","any_source",)"
    R"("backlog_full","error"])";

void name_dtypes(std::vector<std::string> names) { dtype_names() = std::move(names); }

std::string quote(const std::string& text) {
  std::string quoted = "\"";
  for (const char each : text) {
    if (each != '"' && each != '\\' && static_cast<unsigned char>(each) >= ' ') {
      quoted += each;
      continue;
    }
    char escape[8];
    std::snprintf(escape, sizeof escape, "\\u%04x", static_cast<unsigned char>(each));
    quoted += escape;
  }
  return quoted + '"';
}

std::int64_t wall_clock_now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string rows(const std::vector<Record>& records) {
  const std::int64_t offset = clock_offset();
  std::string text = "[";
  for (const Record& record : records) {
    text += text.size() > 1 ? ",\n" : "\n";
    append_row(text, record, offset);
  }
  return text + ']';
}

}  // namespace shm_tensor::trace
