#pragma once

#include <cstring>
#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "channel/recorder.h"
#include "transport/transport.h"
#include "wire/checksum.h"

namespace shm_tensor {

struct ChannelOptions {
  std::int64_t rank = 0;
  std::int64_t peer = 1;
  std::uint64_t backlog_bytes = std::uint64_t{4} << 30;
  std::size_t history_length = 256;
  // For errors: what this rank is doing in the handshake, and why a peer may not have come to it.
  std::string connecting = "connecting";
  Error absence{Fault::kTimeout, "the peer has not come"};
};

struct Stats {
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t copies = 0;
  std::uint64_t pool_misses = 0;
  Clock::duration waited{};
};

// The state that a channel's Sender and Receiver share. The channel's mutex guards it.
class SharedState {
 public:
  explicit SharedState(ChannelOptions chosen)
      : options(std::move(chosen)), recorder(options.history_length) {}

  void attach(std::unique_ptr<Transport> carrier) {
    transport = std::move(carrier);
    posted_ = transport->delivered();
  }

  // Posts a frame, or queues it while the transport is full. Returns the frame's number, to compare
  // with Transport::delivered().
  std::uint64_t post(const Frame& frame, bool urgent = false) {
    if (transport && (backed_up() || !transport->post(frame, urgent))) {
      waiting_.emplace_back(frame, urgent);
    }
    return ++posted_;
  }

  std::uint64_t post(FrameKind kind, bool urgent, Extent data = {}, std::uint64_t count = 0) {
    Frame frame;
    frame.kind = kind;
    frame.data = data;
    frame.count = count;
    return post(frame, urgent);
  }

  // Posts queued frames until the transport is full again. Returns whether any left.
  bool flush() {
    const std::size_t before = waiting_.size();
    while (backed_up() && transport->post(waiting_.front().first, waiting_.front().second)) {
      waiting_.pop_front();
    }
    return waiting_.size() != before;
  }

  // Whether frames are queued, waiting for room in the transport.
  bool backed_up() const { return !waiting_.empty(); }
  void drop_frames() { waiting_.clear(); }

  // Copies part of a message, unless `to` is null. Returns its checksum if the channel verifies.
  std::uint64_t move_bytes(std::byte* to, const std::byte* from, Extent part,
                           std::size_t whole_size) const {
    const Stores stores = stores_for(to, whole_size);
    if (verify) return checksum(to, from, part.length, part.offset, stores);
    if (to != nullptr) copy_bytes(to, from, part.length, stores);
    return 0;
  }

  void finish(const std::shared_ptr<Operation>& operation, std::optional<Error> error = {}) {
    RecordState state = RecordState::kDone;
    if (error) state = is_closing ? RecordState::kClosed : RecordState::kFailed;
    if (error && error->fault() == Fault::kPeerLost) state = RecordState::kPeerLost;
    if (error && error->fault() == Fault::kTimeout) state = RecordState::kTimeout;
    finish(operation, std::move(error), state);
  }

  // Marks an operation as done, and records it in `state`. With no state it leaves no record.
  void finish(const std::shared_ptr<Operation>& operation, std::optional<Error> error,
              std::optional<RecordState> state) {
    operation->error = std::move(error);
    if (state) recorder.add(*operation, *state);
    discard(std::move(operation->keepalive));
    discard(operation);
    operation->done.store(true, std::memory_order_release);
    finished_any = true;
  }

  // Sets an object aside for a caller's thread to destroy, once that has unlocked the mutex.
  // Destroying a tensor can take the GIL or this channel's mutex.
  void discard(std::shared_ptr<void> thing) {
    if (thing) discarded.push_back(std::move(thing));
  }

  std::string peer_name() const { return "rank " + std::to_string(options.peer); }

  // Adds the operation to an error, as in "rank 0, sending to rank 1 with tag 3: ...".
  Error explain(const char* doing, const Subject& subject, const Error& cause) const {
    if (subject.tag == kConnectTag) return cause.after(options.connecting + ": ");
    return cause.after("rank " + std::to_string(options.rank) + ", " + doing + " " + peer_name() +
                       " with " + subject.text() + ": ");
  }

  std::unique_ptr<Transport> transport;  // Empty before the handshake's end, and once closed.
  const ChannelOptions options;
  bool verify = false;
  Recorder recorder;
  Stats stats;
  bool is_closing = false;
  std::optional<Error> lost_send;  // Why a send failed, until a caller has heard of the failure.
  std::vector<std::shared_ptr<void>> discarded;
  bool finished_any = false;
  bool control_is_due = false;

 private:
  std::deque<std::pair<Frame, bool>> waiting_;
  std::uint64_t posted_ = 0;
};

constexpr const char* kSending = "sending to";
constexpr const char* kReceiving = "receiving from";

inline Error checksum_error() {
  return {Fault::kIntegrity, "the checksum does not match, so the tensor changed on its way",
          "Check that nothing writes to a tensor that is being sent or was handed over; otherwise "
          "suspect the hardware"};
}

inline Error out_of_memory_error(const std::string& rank) {
  return {Fault::kTimeout, rank + " has run out of memory for messages that it has not asked for",
          "Receive those first, or raise its memory limit (see `ulimit -v`)"};
}

inline Error closed_error() { return {Fault::kOther, "the channel is closed", "Connect again"}; }

inline Error timeout_error(const Deadline& deadline, const Error& why) {
  return why.after("timed out after " + deadline.text() + ": ");
}

}  // namespace shm_tensor
