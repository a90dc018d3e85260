#pragma once

#include <vector>

#include "os/deadline.h"
#include "transport/rdma/adapter.h"
#include "wire/handshake.h"

namespace shm_tensor::rdma {

// One end of a reliable connection, with one completion queue for both directions.
// What cannot be set up throws kUnavailable.
class QueuePair {
 public:
  QueuePair(const Choice& choice, const Settings& settings, std::uint32_t sends,
            std::uint32_t receives);

  // `total` is all that the channel registers, for the message about memlock.
  const ibv_mr& register_memory(std::byte* bytes, std::size_t size, int access, std::size_t total);
  QueuePairTerms terms(const ibv_mr& target) const;
  void connect(const PortTerms& port, const QueuePairTerms& peer, const Deadline& patience);

  ibv_qp* qp() const { return qp_.get(); }
  ibv_cq* cq() const { return cq_.get(); }
  int event_fd() const { return events_->fd; }
  // Takes the wake-ups off event_fd(). One that is not acknowledged would block destruction.
  void acknowledge_events();

 private:
  void modify(ibv_qp_attr& attributes, int mask, const char* action,
              const Deadline& patience = Deadline(0));

  Choice choice_;
  Settings settings_;
  std::uint32_t first_packet_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  std::vector<Owned<ibv_mr>> memory_;
  Owned<ibv_comp_channel> events_;
  Owned<ibv_cq> cq_;
  Owned<ibv_qp> qp_;
};

}  // namespace shm_tensor::rdma
