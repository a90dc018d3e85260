#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "channel/channel.h"

namespace shm_tensor::trace {

// One channel's records, from before it connects until after it closes. Thread-safe.
//
// Operations that begin before the channel exists are called early. The owner reports those.
class ChannelTrace final : public ChannelObserver,
                           public std::enable_shared_from_this<ChannelTrace> {
 public:
  // `name` is a JSON string.
  ChannelTrace(const ChannelOptions& options, std::string name)
      : options_(options), name_(std::move(name)) {}

  // Records an early operation. Returns its number, for update_early() and forget_early().
  std::uint64_t add_early(Record record);
  // Sets an early operation's state. With `is_final` it moves into the history.
  void update_early(std::uint64_t number, RecordState state, const std::string& error,
                    bool is_final);
  // Removes an early operation, once the channel has taken it over.
  void forget_early(std::uint64_t number);

  // Attaches the connected channel. `id` is the same on both ranks.
  void connect(const std::shared_ptr<Channel>& channel, const std::string& id,
               const std::string& transport);
  // Notes that the handshake has failed, and ends the early operations in `state`.
  void give_up(RecordState state, const std::string& error);

  Snapshot snapshot() const;
  std::string to_json() const;
  void request_dump(std::uint64_t request) const;

  std::int64_t rank() const { return options_.rank; }
  bool is_connecting() const;
  bool is_closed() const;

  void on_dump_request(std::uint64_t request) override;
  void on_peer_death() override;
  void on_close(Snapshot last) override;

 private:
  std::shared_ptr<Channel> channel() const;
  void end_early(Record record, RecordState state, const std::string& error);

  const ChannelOptions options_;
  const std::string name_;
  mutable std::mutex mutex_;  // Never held while a channel's is taken.
  std::weak_ptr<Channel> channel_;
  std::string id_;
  std::string transport_;
  std::map<std::uint64_t, Record> early_;
  std::uint64_t early_count_ = 0;
  std::vector<Record> early_history_;
  std::optional<Snapshot> last_;  // Set once it is closed.
};

}  // namespace shm_tensor::trace
