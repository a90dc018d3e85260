#pragma once

#include <memory>
#include <optional>

#include "channel/channel.h"
#include "wire/device.h"

// Sends and receives the records of wire/device.h. Neither waits for the peer.
namespace shm_tensor {

inline std::shared_ptr<Send> make_byte_send(std::int64_t tag, std::size_t size) {
  auto send = std::make_shared<Send>();
  send->tag = tag;
  send->descriptor.shape = {static_cast<std::int64_t>(size)};
  return send;
}

// Sends a record once `is_ready` returns true. `is_ready` may also modify the record.
template <typename Record, typename IsReady>
std::shared_ptr<Send> send_record_when(Channel& channel, std::int64_t tag, const Record& record,
                                       const IsReady& is_ready) {
  auto send = make_byte_send(tag, sizeof record);
  const auto copy = std::make_shared<Record>(record);
  send->data = reinterpret_cast<const std::byte*>(copy.get());
  send->keepalive = copy;
  send->bytes_ready = [copy, is_ready, was_ready = false]() mutable {
    was_ready = was_ready || is_ready(*copy);
    return was_ready ? sizeof(Record) : 0;
  };
  channel.start(send);
  return send;
}

template <typename Record>
void send_record(Channel& channel, std::int64_t tag, const Record& record) {
  send_record_when(channel, tag, record, [](const Record&) { return true; });
}

// Returns the next record with this tag, if it has arrived.
template <typename Record>
std::optional<Record> poll_record(Channel& channel, std::int64_t tag) {
  constexpr double kSeconds = 10;
  std::shared_ptr<Receive> receive;
  try {
    receive = channel.try_receive({tag}, Deadline(kSeconds));
  } catch (const Error&) {
    return std::nullopt;  // The channel has ended, and the caller's own operation will say how.
  }
  if (!receive) return std::nullopt;
  return decode<Record>(receive->arrival.payload.get(), receive->arrival.length);
}

// Runs an operation as one step of a longer call. Unlike Channel::run(), it throws an interrupt
// even if the operation has succeeded.
template <typename Kind>
void run_to_end(Channel& channel, const std::shared_ptr<Kind>& operation,
                const Deadline& deadline) {
  if (const auto interrupt = channel.run(operation, deadline)) std::rethrow_exception(interrupt);
}

}  // namespace shm_tensor
