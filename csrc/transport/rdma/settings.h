#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "os/nccl_settings.h"

namespace shm_tensor::rdma {

// An IPv6 address, or an IPv4 one mapped into that space, as in a GID.
using GidBytes = std::array<std::uint8_t, 16>;

std::optional<GidBytes> parse_ip(const std::string& ip);
bool is_ipv4(const GidBytes& address);

struct Subnet {
  GidBytes address{};
  int bits = 0;  // Of 128.

  bool contains(const GidBytes& other) const;
};

// NCCL's settings for InfiniBand and RoCE, with its defaults.
struct Settings {
  std::string adapters;  // NCCL_IB_HCA
  std::optional<int> gid_index;
  int routable_gid_index = 1;
  bool prefers_ipv4 = true;
  Subnet address_range;
  int roce_version = 2;
  int partition_index = 0;
  int traffic_class = 0;
  int service_level = 0;
  int timeout = 20;  // Each try takes 4.096 us * 2^timeout. With 0 there is no limit.
  int retries = 7;
  bool relaxed_ordering = true;

  // Reads the settings. Throws kUnavailable if they disable RDMA, or a number is invalid.
  static Settings read(const NcclSettings& nccl = NcclSettings());
};

}  // namespace shm_tensor::rdma
