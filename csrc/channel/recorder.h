#pragma once

#include <unordered_map>
#include <vector>

#include "channel/operation.h"

namespace shm_tensor {

// Keeps a channel's last operations, and the tags that callers poll for. Tags below 0 are the
// channel's own business, and are left out. The channel's mutex guards it.
class Recorder {
 public:
  // A length of 0 turns it off, to measure what it costs.
  explicit Recorder(std::size_t length) : length_(length) {}

  // The time for a record.
  Clock::time_point now() const { return length_ > 0 ? Clock::now() : Clock::time_point(); }

  void add(const Operation& operation, RecordState state);
  void add(const Trail& trail, const EagerTensor& tensor, Clock::time_point finished);
  std::vector<Record> history() const;

  // Notes a try_receive() that found nothing.
  void note_poll(const Subject& subject, Clock::time_point now);
  // Returns since when this thread has done nothing but poll, or zero, and begins anew.
  static Clock::time_point end_polling(Clock::time_point now);
  void list_polls(std::vector<Record>& pending) const;

  static void list(const Operation& operation, bool backlog_full, std::vector<Record>& pending);

 private:
  struct Poll {
    Label label;
    Clock::time_point first;
    Clock::time_point last;
  };

  // Returns the oldest record for overwriting, with `trail` in it. Null if it is not to be kept.
  Record* overwrite(const Trail& trail);

  const std::size_t length_;
  std::vector<Record> ring_;
  std::size_t next_ = 0;
  std::unordered_map<std::int64_t, Poll> polls_;
};

}  // namespace shm_tensor
