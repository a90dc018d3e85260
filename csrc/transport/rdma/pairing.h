#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "wire/handshake.h"

// Chooses which ports of two ranks to connect, and the route between them.
namespace shm_tensor::rdma {

// Indexes into the two ranks' port lists.
struct PortPair {
  std::size_t ours;
  std::size_t theirs;
};

// Returns the pairs to try, in the same order on both ranks. Exactly one rank passes `leads`.
// Throws kUnavailable if no two ports have the same link type.
std::vector<PortPair> pair_ports(const PortList& ours, const PortList& theirs, bool leads);

struct Route {
  bool is_global;  // Packets carry a global routing header.
  std::uint16_t lid;
};

Route route_between(const PortInfo& ours, const PortInfo& theirs);

}  // namespace shm_tensor::rdma
