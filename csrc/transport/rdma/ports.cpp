#include "transport/rdma/ports.h"

#include <arpa/inet.h>

#include <algorithm>
#include <tuple>

#include "os/error.h"
#include "os/settings.h"

namespace shm_tensor::rdma {
namespace {

bool has_address(const Gid& gid, const std::string& ip) {
  std::array<std::uint8_t, 16> bytes{};
  const std::string v6 = ip.find(':') == std::string::npos ? "::ffff:" + ip : ip;
  return ::inet_pton(AF_INET6, v6.c_str(), bytes.data()) == 1 && bytes == gid.bytes;
}

// RoCE v2 is routable and v1 is not. A link-local address reaches only its own segment.
auto gid_merit(const Gid& gid, const std::string& ip) {
  const bool ipv4 = std::count(gid.bytes.begin(), gid.bytes.begin() + 10, 0) == 10;
  const bool link_local = gid.bytes[0] == 0xfe && (gid.bytes[1] & 0xc0) == 0x80;
  return std::tuple{gid.roce_v2, has_address(gid, ip), ipv4, !link_local};
}

std::optional<Gid> choose_gid(const Port& port, const Settings& settings, const std::string& ip) {
  std::optional<Gid> best;
  for (const Gid& gid : port.gids) {
    if (!port.is_ethernet) return gid;  // InfiniBand goes by LID.
    if (settings.gid_index && gid.index != *settings.gid_index) continue;
    if (!best || gid_merit(gid, ip) > gid_merit(*best, ip)) best = gid;
  }
  return best;
}

// How many levels of the PCI tree two devices share.
std::ptrdiff_t shared_depth(const std::string& one, const std::string& other) {
  const auto parting = std::mismatch(one.begin(), one.end(), other.begin(), other.end()).first;
  return std::count(one.begin(), parting, '/');
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings;
  settings.adapters = read_setting("NCCL_IB_HCA");
  // NCCL takes -1 for "choose for me".
  if (const int index = read_number_setting("NCCL_IB_GID_INDEX", -1, 255).value_or(-1);
      index >= 0) {
    settings.gid_index = index;
  }
  settings.traffic_class = std::max(read_number_setting("NCCL_IB_TC", -1, 255).value_or(0), 0);
  settings.service_level = std::max(read_number_setting("NCCL_IB_SL", -1, 15).value_or(0), 0);
  settings.timeout = read_number_setting("NCCL_IB_TIMEOUT", 0, 31).value_or(settings.timeout);
  settings.disabled = read_number_setting("NCCL_IB_DISABLE", 0, 1).value_or(0) == 1;
  return settings;
}

std::string Choice::text() const {
  return port.adapter + ":" + std::to_string(port.number) +
         (port.is_ethernet ? ", RoCE GID " + std::to_string(gid.index)
                           : ", InfiniBand LID " + std::to_string(port.lid));
}

Choice choose_port(const std::vector<Port>& ports, const Settings& settings, const Locality& near) {
  const auto merit = [&](const Choice& choice) {
    // Where a host has both, the Ethernet ports usually serve storage.
    return std::tuple{!choice.port.is_ethernet,
                      shared_depth(choice.port.pci_path, near.gpu_pci_path),
                      has_address(choice.gid, near.ip)};
  };
  const NameFilter allowed(settings.adapters);
  std::optional<Choice> best;
  std::string rejections;
  for (const Port& port : ports) {
    const std::optional<Gid> gid = choose_gid(port, settings, near.ip);
    std::string why;
    if (!allowed.admits(port.adapter, port.number)) {
      why = "is left out by NCCL_IB_HCA=" + settings.adapters;
    } else if (!port.active) {
      why = "is down";
    } else if (!gid) {
      why = settings.gid_index
                ? "has no GID at NCCL_IB_GID_INDEX=" + std::to_string(*settings.gid_index)
                : "has no GID";
    } else {
      if (!best || merit({port, *gid}) > merit(*best)) best = {port, *gid};
      continue;
    }
    rejections += "; " + port.adapter + ":" + std::to_string(port.number) + " " + why;
  }
  if (best) return *best;
  throw Error(Fault::kUnavailable,
              ports.empty() ? "there is no RDMA device. In a container, pass /dev/infiniband in"
                            : "no RDMA port can be used" + rejections);
}

}  // namespace shm_tensor::rdma
