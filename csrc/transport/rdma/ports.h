#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "transport/rdma/settings.h"
#include "wire/handshake.h"

// Ranks each host's ports, and chooses which ports of two ranks to connect and the route between
// them. Nothing here needs a verbs device.
namespace shm_tensor::rdma {

struct Gid {
  int index = 0;
  GidBytes bytes{};
};

// A port, as libibverbs reports it.
struct Port {
  std::string adapter;
  std::string folder;  // The adapter's folder in sysfs, such as /sys/class/infiniband/mlx5_0.
  int number = 1;
  bool active = false;
  bool is_ethernet = false;
  bool needs_grh = false;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::vector<Gid> gids;
};

// Where a PCI device sits. Unknown parts keep their defaults.
struct Position {
  std::string path;  // Under /sys/devices.
  int numa_node = -1;
};

// Reads a device's position. `device` is a link such as /sys/bus/pci/devices/0000:3b:00.0.
Position read_position(const std::string& device);

// Where this rank runs, which decides its best port.
struct Locality {
  Position gpu;
  std::string ip;
  unsigned local_rank = 0;  // Spreads a host's ranks over equally good ports.
};

struct Choice {
  Port port;
  Gid gid;

  PortInfo info() const;
  std::string text() const;
};

// Returns the usable ports, best first. With none, throws kUnavailable with each port's reason.
std::vector<Choice> rank_ports(const std::vector<Port>& ports, const Settings& settings,
                               const Locality& near);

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
