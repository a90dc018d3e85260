#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/liveness.h"
#include "transport/transport.h"
#include "wire/batch.h"

namespace shm_tensor {

// A transport without a wire of its own: two threads of the caller's carry its batches and their
// payloads, in our case over torch.distributed.
class Relay : public std::enable_shared_from_this<Relay> {
 public:
  // `socket` may be empty. On one host it reports a death that a forked child would hide.
  Relay(std::size_t pool_bytes, std::size_t peer_pool_bytes, Reservation when, Socket socket);

  // The channel's end. Its destruction makes take() return a last batch.
  std::unique_ptr<Transport> transport();

  const Pool& outbox() const { return outbox_; }
  const Pool& inbox() const { return inbox_; }

  // Whether the peer's end of the socket is closed.
  bool peer_hung_up() const;

  // Sending: take(), carry the batch and then its payloads, sent(). False at the deadline.
  bool take(Batch& batch, const Deadline& deadline);
  void sent(const Batch& batch);
  // Receiving: carry a batch, reserve and carry its payloads, put().
  void put(const Batch& batch);
  void lose(const std::string& why);

 private:
  class End;

  Pool outbox_;
  Pool inbox_;
  Liveness liveness_;
  Doorbell bell_;

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Frame> outgoing_;
  std::deque<Frame> incoming_;
  std::uint64_t delivered_ = 0;
  std::optional<std::string> loss_;
  bool closed_ = false;
};

}  // namespace shm_tensor
