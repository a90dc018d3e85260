#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "transport/rdma/settings.h"
#include "transport/rdma/sysfs.h"
#include "wire/handshake.h"

// Ranks one host's ports, and chooses a GID for each. Nothing here needs a verbs device.
namespace shm_tensor::rdma {

struct Gid {
  int index = 0;
  GidBytes bytes{};
};

// A port, as libibverbs reports it.
struct Port {
  std::string adapter;
  std::string folder;  // The adapter's folder in sysfs.
  int number = 1;
  bool active = false;
  bool is_ethernet = false;
  bool needs_grh = false;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::vector<Gid> gids;
};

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

// Returns the LID by which other InfiniBand subnets reach this GID's port, or 0.
inline std::uint16_t floating_lid(const GidBytes& gid) {
  return static_cast<std::uint16_t>(gid[4] << 8 | gid[5]);
}

}  // namespace shm_tensor::rdma
