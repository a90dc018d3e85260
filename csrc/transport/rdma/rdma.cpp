// The RDMA handshake, which finds a pair of ports that works.

#include "transport/rdma/rdma.h"

#include <cctype>

#include "transport/control.h"
#include "transport/rdma/ports.h"
#include "transport/rdma/rdma_transport.h"

namespace shm_tensor {
namespace {

// The time allowed for each pair of ports but the last. It covers one retransmission at NCCL's
// default timeout.
constexpr double kSecondsPerTry = 5;

std::vector<rdma::Choice> usable_ports(const rdma::Settings& settings, const RdmaHints& hints) {
  std::string gpu = hints.gpu_pci_address;
  for (char& letter : gpu) letter = static_cast<char>(std::tolower(letter));
  const auto position =
      gpu.empty() ? rdma::Position() : rdma::read_position("/sys/bus/pci/devices/" + gpu);
  return rdma::rank_ports(rdma::list_ports(), settings, {position, hints.ip, hints.local_rank});
}

PortList list_for_peer(const std::vector<rdma::Choice>& ranked) {
  PortList list;
  for (; list.count < std::min(ranked.size(), list.ports.size()); ++list.count) {
    list.ports[list.count] = ranked[list.count].info();
  }
  return list;
}

// Connects one pair of ports and tests it. Throws on both sides or on neither.
void try_ports(rdma::RdmaTransport& transport, const rdma::Settings& settings,
               const rdma::Choice& ours, const PortInfo& theirs, double seconds,
               const Deadline& deadline) {
  const Socket& control = transport.control();
  QueuePairInfo info;
  agree(control, deadline, [&] { info = transport.open_port(ours, settings); });
  const QueuePairInfo peer = exchange(control, info, deadline);
  const Deadline try_deadline(std::min(seconds, deadline.seconds_left()));
  agree(control, deadline, [&] { transport.connect(theirs, peer, try_deadline); });
  agree(control, deadline, [&] { probe(transport, deadline, seconds); });
}

}  // namespace

std::string describe_rdma_port(const RdmaHints& hints) {
  return usable_ports(rdma::Settings::read(), hints).front().text();
}

RdmaConnection connect_rdma(Socket socket, std::size_t pool_bytes, const RdmaHints& hints,
                            bool leads, const Deadline& deadline) {
  auto transport = std::make_unique<rdma::RdmaTransport>(std::move(socket));
  const Socket& control = transport->control();
  const std::size_t peers_pool = exchange(control, PoolInfo{pool_bytes}, deadline).pool_bytes;
  rdma::Settings settings;
  std::vector<rdma::Choice> ranked;
  agree(control, deadline, [&] {
    settings = rdma::Settings::read();
    ranked = usable_ports(settings, hints);
    transport->create_pools(pool_bytes, peers_pool);
  });
  const PortList ours = list_for_peer(ranked);
  const PortList theirs = exchange(control, ours, deadline);

  const std::vector<rdma::PortPair> pairs = rdma::pair_ports(ours, theirs, leads);
  std::string tried;
  std::optional<Error> first_failure;
  for (const rdma::PortPair& pair : pairs) {
    const PortInfo& peer = theirs.ports[pair.theirs];
    const std::string ports = ours.ports[pair.ours].name() + " to " + peer.name();
    try {
      const double seconds = &pair == &pairs.back() ? kProbeSeconds : kSecondsPerTry;
      try_ports(*transport, settings, ranked[pair.ours], peer, seconds, deadline);
      return {std::move(transport), ports};
    } catch (const Error& error) {
      if (error.fault() != Fault::kUnavailable) throw;
      if (!first_failure) first_failure = error;
      tried.append(tried.empty() ? "" : ", ").append(ports);
    }
  }
  throw first_failure->after("no pair of ports works (" + tried + "): ");
}

}  // namespace shm_tensor
