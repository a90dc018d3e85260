#pragma once

#include <memory>
#include <vector>

#include "driver/verbs.h"
#include "os/deadline.h"
#include "transport/rdma/ports.h"
#include "wire/handshake.h"

// The set-up calls to libibverbs: listing the adapters' ports, and opening a queue pair on one.
namespace shm_tensor::rdma {

std::vector<Port> list_ports();

template <typename Resource>
using Owned = std::unique_ptr<Resource, int (*)(Resource*)>;

// One end of a reliable connection, with one completion queue for both directions. Any failure to
// set it up throws kUnavailable.
class QueuePair {
 public:
  QueuePair(const Choice& choice, const Settings& settings, std::uint32_t sends,
            std::uint32_t receives);

  // Registers memory with the adapter. `total` is all that the channel registers, and is used only
  // in the error about the memlock limit.
  const ibv_mr& register_memory(std::byte* bytes, std::size_t size, int access, std::size_t total);
  QueuePairInfo info(const ibv_mr& target) const;
  void connect(const PortInfo& port, const QueuePairInfo& peer, const Deadline& try_deadline);

  ibv_qp* qp() const { return qp_.get(); }
  ibv_cq* cq() const { return cq_.get(); }
  int event_fd() const { return events_->fd; }
  // Drains and acknowledges event_fd(). An unacknowledged event would block destruction.
  void acknowledge_events();

 private:
  void modify(ibv_qp_attr& attributes, int mask, const char* action,
              const Deadline& try_deadline = Deadline(0));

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
