#pragma once

#include <unordered_map>
#include <vector>

#include "channel/operation.h"

namespace shm_tensor {

// Keeps a channel's last operations, and the tags that callers poll for. The channel's mutex guards
// it.
class Recorder {
 public:
  // Keeps `length` operations. 0 turns recording off, to measure what it costs.
  explicit Recorder(std::size_t length) : length_(length) {}

  // Returns the time, or zero if recording is off.
  Clock::time_point now() const { return length_ > 0 ? Clock::now() : Clock::time_point(); }

  void add(const Operation& operation, RecordState state);
  void add(const RecordHeader& header, const EagerTensor& tensor, Clock::time_point finished);
  std::vector<Record> history() const;

  // Notes a try_receive() that found nothing.
  void note_poll(const Subject& subject, Clock::time_point now);
  // Ends this thread's run of polls. Returns when the run began, or zero if there is none.
  static Clock::time_point end_polling(Clock::time_point now);
  void list_polls(std::vector<Record>& pending) const;

  static void list(const Operation& operation, bool backlog_full, std::vector<Record>& pending);

 private:
  struct Poll {
    Label label;
    Clock::time_point first;
    Clock::time_point last;
  };

  // Starts a record in the ring, over the oldest if that is full. Returns null if the operation is
  // not to be recorded.
  Record* overwrite(const RecordHeader& header);

  const std::size_t length_;
  std::vector<Record> ring_;
  std::size_t next_ = 0;
  std::unordered_map<std::int64_t, Poll> polls_;
};

}  // namespace shm_tensor
