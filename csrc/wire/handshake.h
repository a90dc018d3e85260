#pragma once

#include <array>
#include <cstdint>

#include "os/error.h"
#include "wire/record.h"

namespace shm_tensor {

using Secret = std::array<std::uint8_t, 32>;

// The first record that each side sends. Its secret proves that the sender has read the store.
struct Greeting {
  static constexpr std::uint32_t kMagic = 0x544d4853;  // "SHMT"

  std::uint32_t magic = kMagic;
  std::uint32_t version = kProtocolVersion;
  Secret secret{};  // The secret that the recipient published.

  void validate() const {
    if (magic != kMagic || version != kProtocolVersion) throw_malformed("another protocol");
  }

  // Whether it holds the expected secret. The comparison takes constant time.
  bool proves(const Secret& expected) const {
    unsigned difference = 0;
    for (std::size_t i = 0; i < secret.size(); ++i) difference |= secret[i] ^ expected[i];
    return difference == 0;
  }
};

// The outcome of one handshake step. Exchanging it lets both sides continue or fail together.
struct Verdict {
  std::uint8_t fault = 0;  // A Fault, or 0 for success.
  Text<511> reason;

  void validate() const {
    if (fault > static_cast<std::uint8_t>(Fault::kInvalid)) throw_malformed("an unknown verdict");
  }
};

struct PoolInfo {
  std::uint64_t pool_bytes = 0;

  void validate() const {
    if (pool_bytes == 0 || pool_bytes > kMaxPoolBytes || pool_bytes % kAlignment != 0) {
      throw_malformed("an impossible pool size");
    }
  }
};

// What a peer must know to reach an RDMA port.
struct PortInfo {
  Text<64> adapter;
  std::array<std::uint8_t, 16> gid{};
  std::uint16_t lid = 0;
  std::uint8_t number = 0;
  std::uint8_t mtu = 0;  // An ibv_mtu.
  std::uint8_t is_ethernet = 0;
  std::uint8_t needs_grh = 0;

  std::string name() const { return adapter.str() + ":" + std::to_string(number); }
};

// A rank's usable ports, best first.
struct PortList {
  std::uint16_t count = 0;
  std::array<PortInfo, 32> ports;

  void validate() const {
    if (count == 0 || count > ports.size()) throw_malformed("an impossible number of ports");
    for (std::size_t i = 0; i < count; ++i) {
      if (ports[i].mtu < 1 || ports[i].mtu > 5 || ports[i].is_ethernet > 1) {
        throw_malformed("an impossible port");
      }
    }
  }
};

// What one end of a reliable connection must know of the other.
struct QueuePairInfo {
  std::uint64_t address = 0;  // Of the frame ring. The inbox follows it.
  std::uint32_t rkey = 0;
  std::uint32_t queue_pair = 0;
  std::uint64_t first_packet = 0;

  void validate() const {
    constexpr std::uint32_t kLimit = 1 << 24;
    if (queue_pair >= kLimit || first_packet >= kLimit) {
      throw_malformed("impossible queue-pair details");
    }
  }
};

}  // namespace shm_tensor
