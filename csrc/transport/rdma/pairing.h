#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "wire/handshake.h"

// Which port of one rank to connect with which of the other's, and by what route.
namespace shm_tensor::rdma {

// Places in the two ranks' lists.
struct PortPair {
  std::size_t ours;
  std::size_t theirs;
};

// Returns the pairs to try, in an order that both ranks work out alike. Exactly one of them leads.
// Throws kUnavailable if no two ports have the same link type.
std::vector<PortPair> pair_ports(const PortList& ours, const PortList& theirs, bool leads);

struct Route {
  bool is_global;  // Packets carry a global routing header.
  std::uint16_t lid;
};

Route route_between(const PortTerms& ours, const PortTerms& theirs);

}  // namespace shm_tensor::rdma
