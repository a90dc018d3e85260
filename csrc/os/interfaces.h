#pragma once

#include <string>

namespace shm_tensor {

// Returns an address of this host on an interface that NCCL_SOCKET_IFNAME allows: `preferred` if it
// qualifies, and otherwise the one most likely to reach other hosts.
std::string choose_local_ip(const std::string& preferred);

}  // namespace shm_tensor
