#include "transport/rdma/settings.h"

#include <arpa/inet.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "os/error.h"

namespace shm_tensor::rdma {
namespace {

// Parses NCCL_IB_ADDR_RANGE. As in NCCL, anything but ADDRESS/BITS of the chosen family matches
// every address.
Subnet parse_range(const std::string& text, bool ipv4) {
  const std::size_t slash = text.find('/');
  const auto address = parse_ip(text.substr(0, slash));
  if (slash == std::string::npos || !address || is_ipv4(*address) != ipv4) return {};
  const long bits = std::strtol(text.c_str() + slash + 1, nullptr, 10);
  if (bits < 0 || bits > (ipv4 ? 32 : 128)) return {};
  return {*address, static_cast<int>(bits) + (ipv4 ? 96 : 0)};
}

}  // namespace

std::optional<GidBytes> parse_ip(const std::string& ip) {
  GidBytes bytes{};
  const std::string v6 = ip.find(':') == std::string::npos ? "::ffff:" + ip : ip;
  if (::inet_pton(AF_INET6, v6.c_str(), bytes.data()) != 1) return std::nullopt;
  return bytes;
}

bool is_ipv4(const GidBytes& address) {
  return Subnet{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}, 96}.contains(address);
}

bool Subnet::contains(const GidBytes& other) const {
  for (int bit = 0; bit < bits; ++bit) {
    if (((address[bit / 8] ^ other[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
  }
  return true;
}

Settings Settings::read(const NcclSettings& nccl) {
  if (nccl.number("NCCL_IB_DISABLE", INT_MIN, INT_MAX).value_or(0) != 0) {
    throw Error(Fault::kUnavailable, nccl.describe("NCCL_IB_DISABLE"));
  }
  Settings settings;
  // For several of these NCCL takes -1 as "choose for me".
  const auto take = [&](int& value, const char* name, int highest) {
    if (const int given = nccl.number(name, -1, highest).value_or(-1); given >= 0) value = given;
  };
  settings.adapters = nccl.text("NCCL_IB_HCA");
  int gid_index = -1;
  take(gid_index, "NCCL_IB_GID_INDEX", 255);
  if (gid_index >= 0) settings.gid_index = gid_index;
  take(settings.routable_gid_index, "NCCL_IB_ROUTABLE_FLID_GID_INDEX", 255);
  settings.prefers_ipv4 = nccl.text("NCCL_IB_ADDR_FAMILY") != "AF_INET6";
  settings.address_range = parse_range(nccl.text("NCCL_IB_ADDR_RANGE"), settings.prefers_ipv4);
  take(settings.roce_version, "NCCL_IB_ROCE_VERSION_NUM", 2);
  take(settings.partition_index, "NCCL_IB_PKEY", 0xffff);
  take(settings.traffic_class, "NCCL_IB_TC", 255);
  take(settings.service_level, "NCCL_IB_SL", 15);
  take(settings.timeout, "NCCL_IB_TIMEOUT", INT_MAX);
  if (settings.timeout > 31) settings.timeout = 0;
  // The adapter's field has three bits, and job scripts often ask for more.
  take(settings.retries, "NCCL_IB_RETRY_CNT", INT_MAX);
  settings.retries = std::min(settings.retries, 7);
  settings.relaxed_ordering = nccl.number("NCCL_IB_PCI_RELAXED_ORDERING", 0, 2) != 0;
  return settings;
}

}  // namespace shm_tensor::rdma
