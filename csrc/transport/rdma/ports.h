#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// Which adapter, port and GID to use. Nothing here needs a verbs device.
namespace shm_tensor::rdma {

struct Settings {
  std::string adapters;  // NCCL_IB_HCA
  std::optional<int> gid_index;
  int traffic_class = 0;
  int service_level = 0;
  int timeout = 18;  // Each of 7 tries takes 4.096 us * 2^timeout.
  bool disabled = false;

  static Settings from_environment();
};

struct Gid {
  int index = 0;
  std::array<std::uint8_t, 16> bytes{};
  bool roce_v2 = false;
};

struct Port {
  std::string adapter;
  int number = 1;
  bool active = false;
  bool is_ethernet = false;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::string pci_path;  // Under /sys/devices.
  std::vector<Gid> gids;
};

// What makes one port better than another for this rank. Either may be empty.
struct Locality {
  std::string gpu_pci_path;
  std::string ip;
};

struct Choice {
  Port port;
  Gid gid;

  std::string text() const;
};

// Throws kUnavailable, with the reason against each port.
Choice choose_port(const std::vector<Port>& ports, const Settings& settings, const Locality& near);

}  // namespace shm_tensor::rdma
