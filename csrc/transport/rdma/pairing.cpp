#include "transport/rdma/pairing.h"

#include <algorithm>
#include <tuple>

#include "transport/rdma/ports.h"

namespace shm_tensor::rdma {
namespace {

// Compares the last two bytes of the prefixes, which name the subnet. The two before them hold the
// floating LID.
bool in_one_infiniband_subnet(const PortInfo& one, const PortInfo& other) {
  return one.gid[6] == other.gid[6] && one.gid[7] == other.gid[7];
}

// Scores how likely two ports are to share a network. A GID has no netmask, so this assumes /24 for
// IPv4 and /64 for IPv6.
auto similarity(const PortInfo& one, const PortInfo& other) {
  const bool same_subnet = one.is_ethernet != 0
                               ? Subnet{one.gid, is_ipv4(one.gid) ? 120 : 64}.contains(other.gid)
                               : in_one_infiniband_subnet(one, other);
  return std::tuple{same_subnet, one.name() == other.name()};
}

// Returns all pairs of ports with the same link type, best ports first.
std::vector<PortPair> possible_pairs(const PortList& ours, const PortList& theirs) {
  std::vector<PortPair> pairs;
  for (std::size_t i = 0; i < ours.count; ++i) {
    for (std::size_t j = 0; j < theirs.count; ++j) {
      if (ours.ports[i].is_ethernet == theirs.ports[j].is_ethernet) pairs.push_back({i, j});
    }
  }
  std::sort(pairs.begin(), pairs.end(), [](const PortPair& one, const PortPair& other) {
    return std::pair(one.ours + one.theirs, one.ours) <
           std::pair(other.ours + other.theirs, other.ours);
  });
  return pairs;
}

// Returns the pairs to try, as the leading rank sees them: the two best ports, then similar ports,
// then the rest.
std::vector<PortPair> leaders_order(const PortList& ours, const PortList& theirs) {
  constexpr std::size_t kMaxTries = 6;
  std::vector<PortPair> order;
  const auto add = [&](const PortPair& pair) {
    const bool is_new = std::none_of(order.begin(), order.end(), [&](const PortPair& other) {
      return other.ours == pair.ours && other.theirs == pair.theirs;
    });
    if (is_new && order.size() < kMaxTries) order.push_back(pair);
  };
  const std::vector<PortPair> pairs = possible_pairs(ours, theirs);
  if (pairs.empty()) {
    throw Error(Fault::kUnavailable, "one rank has only InfiniBand ports and the other only RoCE",
                "Set NCCL_IB_HCA alike on both");
  }
  add(pairs.front());
  // Rails are often separate networks, so each port in turn is paired with the most similar one.
  const auto how_alike = [&](const PortPair& pair) {
    return similarity(ours.ports[pair.ours], theirs.ports[pair.theirs]);
  };
  for (std::size_t place = 0; place < std::max(ours.count, theirs.count); ++place) {
    for (const auto side : {&PortPair::ours, &PortPair::theirs}) {
      const PortPair* best = nullptr;
      for (const PortPair& pair : pairs) {
        if (pair.*side == place && (!best || how_alike(pair) > how_alike(*best))) best = &pair;
      }
      if (best != nullptr) add(*best);
    }
  }
  for (const PortPair& pair : pairs) add(pair);
  return order;
}

}  // namespace

std::vector<PortPair> pair_ports(const PortList& ours, const PortList& theirs, bool leads) {
  if (leads) return leaders_order(ours, theirs);
  std::vector<PortPair> order = leaders_order(theirs, ours);
  for (PortPair& pair : order) std::swap(pair.ours, pair.theirs);
  return order;
}

Route route_between(const PortInfo& ours, const PortInfo& theirs) {
  if (ours.is_ethernet != 0) return {true, theirs.lid};
  if (in_one_infiniband_subnet(ours, theirs)) {
    return {ours.needs_grh != 0 || theirs.needs_grh != 0, theirs.lid};
  }
  const std::uint16_t floating = floating_lid(theirs.gid);
  return {true, floating != 0 ? floating : theirs.lid};
}

}  // namespace shm_tensor::rdma
