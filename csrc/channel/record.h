#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "os/deadline.h"
#include "wire/frame.h"
#include "wire/label.h"

namespace shm_tensor {

enum class Direction : std::uint8_t { kSend, kReceive };

// How a tensor's bytes crossed the transport.
enum class Route : std::uint8_t { kUnknown, kRing, kBlock, kPieces, kIpc, kStaged };

inline Route route_of(Placement placement, Route of_payload) {
  if (placement == Placement::kHost) return of_payload;
  return placement == Placement::kDeviceTicket ? Route::kIpc : Route::kStaged;
}

enum class RecordState : std::uint8_t {
  kPosted,   // Started, and nobody waits for it.
  kWaiting,  // A thread is blocked on it.
  kPolling,  // A caller keeps asking for it.
  kUnasked,  // A message that no receive has asked for.
  kTimeout,  // The last wait for it timed out.
  kDone,
  kPeerLost,
  kWithdrawn,
  kClosed,  // Its own channel was closed first.
  kFailed,
};

// The fields that an operation fills in as it goes, and that its Record copies. A time of zero
// means that the event has not happened.
struct RecordHeader : Subject {
  // Other negative tags are internal.
  bool is_recorded() const { return tag >= 0 || tag == kConnectTag; }

  Direction direction = Direction::kSend;
  Route route = Route::kUnknown;
  bool any_source = false;
  bool backlog_full = false;
  std::uint64_t message = 0;  // Its number in this direction, from 1. The same on both ranks.
  Clock::time_point started;
  Clock::time_point wait_began;
};

// One operation, pending or finished. It never holds a tensor's values.
struct Record : RecordHeader {
  RecordState state = RecordState::kPosted;
  bool has_tensor = false;
  Descriptor tensor;
  Clock::time_point finished;
  std::string error;
};

enum class PeerState : std::uint8_t { kUnknown, kConnected, kClosed, kDied };

// A channel's records at one moment.
struct Snapshot {
  std::vector<Record> pending;  // Oldest first, as is the history.
  std::vector<Record> history;
  PeerState peer_state = PeerState::kUnknown;
  std::uint64_t backlog_bytes = 0;
};

// Receives the events on which a channel's records are written, under the channel's mutex.
class ChannelObserver {
 public:
  virtual ~ChannelObserver() = default;
  virtual void on_dump_request(std::uint64_t request) = 0;
  virtual void on_peer_death() = 0;
  virtual void on_close(Snapshot last) = 0;
};

}  // namespace shm_tensor
