#include "transport/rdma/ports.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include "os/error.h"

namespace shm_tensor::rdma {
namespace {

// Opens one of a port's files in sysfs, for a fact that libibverbs does not report.
std::ifstream port_file(const Port& port, const std::string& name) {
  return std::ifstream(port.folder + "/ports/" + std::to_string(port.number) + "/" + name);
}

// Whether the adapter in this folder only manages NVSwitches, by its product data. Only root can
// read that.
bool manages_switches(const std::string& adapter) {
  // Cached, because the kernel fetches the data from the firmware four bytes at a time.
  static std::mutex mutex;
  static std::map<std::string, bool> known;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = known.try_emplace(adapter);
  if (is_new) {
    std::string data(1024, '\0');
    std::ifstream(adapter + "/device/vpd").read(data.data(), std::streamsize{1024});
    entry->second = data.find("SMDL=SW_MNG") != std::string::npos;
  }
  return entry->second;
}

// Returns the LID by which other InfiniBand subnets reach this GID's port, or 0.
std::uint16_t floating_lid(const GidBytes& gid) {
  return static_cast<std::uint16_t>(gid[4] << 8 | gid[5]);
}

// Scores a RoCE GID. Higher is better, and earlier members count more.
auto gid_score(const Port& port, const Gid& gid, const Settings& settings, const std::string& ip) {
  // A link-local address reaches only its own segment.
  const bool routable = !Subnet{{0xfe, 0x80}, 10}.contains(gid.bytes);
  std::string type;
  std::getline(port_file(port, "gid_attrs/types/" + std::to_string(gid.index)), type);
  const int version = type == "RoCE v2" ? 2 : 1;
  return std::tuple{settings.address_range.contains(gid.bytes), routable,
                    is_ipv4(gid.bytes) == settings.prefers_ipv4, version == settings.roce_version,
                    parse_ip(ip) == gid.bytes};
}

std::optional<Gid> choose_gid(const Port& port, const Settings& settings, const std::string& ip) {
  const auto is_better = [&](const Gid& gid, const Gid& other) {
    if (!port.is_ethernet) {
      return gid.index == settings.routable_gid_index && floating_lid(gid.bytes) != 0;
    }
    return gid_score(port, gid, settings, ip) > gid_score(port, other, settings, ip);
  };
  std::optional<Gid> best;
  for (const Gid& gid : port.gids) {
    if (port.is_ethernet && settings.gid_index && gid.index != *settings.gid_index) continue;
    if (!best || is_better(gid, *best)) best = gid;
  }
  return best;
}

// Returns how many levels of the PCI tree two devices share.
std::ptrdiff_t shared_depth(const std::string& one, const std::string& other) {
  const auto parting = std::mismatch(one.begin(), one.end(), other.begin(), other.end()).first;
  return std::count(one.begin(), parting, '/');
}

using PortScore = std::tuple<std::ptrdiff_t, bool, double, bool>;

// Scores a port: by its nearness to the GPU, and then by its speed. Higher is better.
PortScore port_score(const Port& port, const Position& gpu) {
  const Position position = read_position(port.folder + "/device");
  double gigabits = 0;
  port_file(port, "rate") >> gigabits;  // "400 Gb/sec (4X NDR)"
  // Link type comes last. Where all else is equal, the Ethernet ports usually serve storage.
  return {shared_depth(position.path, gpu.path),
          gpu.numa_node >= 0 && position.numa_node == gpu.numa_node, gigabits, !port.is_ethernet};
}

// Returns the port's PCI path without the function number. Only some of a device's functions have
// product data.
std::string pci_slot(const Port& port) {
  const std::string path = read_position(port.folder + "/device").path;
  return path.substr(0, path.rfind('.'));
}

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

Position read_position(const std::string& device) {
  char resolved[PATH_MAX];
  if (::realpath(device.c_str(), resolved) == nullptr) return {};
  Position position{resolved};
  std::ifstream(device + "/numa_node") >> position.numa_node;
  return position;
}

PortInfo Choice::info() const {
  return {Text<64>(port.adapter),
          gid.bytes,
          port.lid,
          static_cast<std::uint8_t>(port.number),
          port.mtu,
          port.is_ethernet,
          port.needs_grh};
}

std::string Choice::text() const {
  return info().name() + (port.is_ethernet ? ", RoCE GID " + std::to_string(gid.index)
                                           : ", InfiniBand LID " + std::to_string(port.lid));
}

std::vector<Choice> rank_ports(const std::vector<Port>& ports, const Settings& settings,
                               const Locality& near) {
  std::set<std::string> switch_managers;
  for (const Port& port : ports) {
    if (!port.is_ethernet && manages_switches(port.folder)) switch_managers.insert(pci_slot(port));
  }
  const NameFilter allowed(settings.adapters);
  std::map<PortScore, std::vector<Choice>, std::greater<>> by_score;
  std::string rejections;
  for (const Port& port : ports) {
    std::string why;
    if (!allowed.admits(port.adapter, port.number)) {
      why = "is left out by NCCL_IB_HCA=" + settings.adapters;
    } else if (!port.active) {
      why = "is down";
    } else if (switch_managers.count(pci_slot(port)) > 0) {
      why = "only manages NVSwitches";
    } else if (const std::optional<Gid> gid = choose_gid(port, settings, near.ip)) {
      by_score[port_score(port, near.gpu)].push_back({port, *gid});
      continue;
    } else {
      why = settings.gid_index
                ? "has no GID at NCCL_IB_GID_INDEX=" + std::to_string(*settings.gid_index)
                : "has no GID";
    }
    rejections += "; " + port.adapter + ":" + std::to_string(port.number) + " " + why;
  }
  std::vector<Choice> ranked;
  for (const auto& [score, equals] : by_score) {
    for (std::size_t i = 0; i < equals.size(); ++i) {
      ranked.push_back(equals[(near.local_rank + i) % equals.size()]);
    }
  }
  if (!ranked.empty()) return ranked;
  throw Error(Fault::kUnavailable,
              ports.empty() ? "there is no RDMA device. In a container, pass /dev/infiniband in"
                            : "no RDMA port can be used" + rejections);
}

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
