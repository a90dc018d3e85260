#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "channel/channel.h"

namespace shm_tensor::trace {

// One channel's records, from before it connects until after it closes. Thread-safe.
class ChannelTrace final : public ChannelObserver {
 public:
  // `name` is a JSON string.
  ChannelTrace(const std::shared_ptr<Channel>& channel, std::string name)
      : options_(channel->options()), name_(std::move(name)), channel_(channel) {}

  // Notes the handshake's result. `id` is the same on both ranks.
  void name_connection(const std::string& id, const std::string& transport);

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

  const ChannelOptions options_;
  const std::string name_;
  mutable std::mutex mutex_;  // Never held while a channel's is taken.
  const std::weak_ptr<Channel> channel_;
  std::string id_;
  std::string transport_;
  std::optional<Snapshot> last_;  // Set once it is closed.
};

}  // namespace shm_tensor::trace
