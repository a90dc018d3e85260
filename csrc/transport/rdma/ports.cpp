#include "transport/rdma/ports.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <tuple>

#include "os/error.h"

namespace shm_tensor::rdma {
namespace {

// Scores a RoCE GID. Higher is better, and earlier members count more.
auto gid_score(const Port& port, const Gid& gid, const Settings& settings, const std::string& ip) {
  // A link-local address reaches only its own segment.
  const bool routable = !Subnet{{0xfe, 0x80}, 10}.contains(gid.bytes);
  const int version = is_roce_v2(port.folder, port.number, gid.index) ? 2 : 1;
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
  // Link type comes last. Where all else is equal, the Ethernet ports usually serve storage.
  return {shared_depth(position.path, gpu.path),
          gpu.numa_node >= 0 && position.numa_node == gpu.numa_node,
          read_gigabits(port.folder, port.number), !port.is_ethernet};
}

// Returns the port's PCI path without the function number. Only some of a device's functions have
// product data.
std::string pci_slot(const Port& port) {
  const std::string path = read_position(port.folder + "/device").path;
  return path.substr(0, path.rfind('.'));
}

}  // namespace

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

}  // namespace shm_tensor::rdma
