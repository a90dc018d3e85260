#pragma once

#include <memory>
#include <string>

#include "os/socket.h"
#include "transport/transport.h"

namespace shm_tensor {

// What this rank is close to. Either may be empty.
struct RdmaHints {
  std::string gpu_pci_address;
  std::string ip;
};

// Names the port that a connection would use. Throws kUnavailable if there is none.
std::string describe_rdma_port(const RdmaHints& hints);

// Both sides call this on an authenticated socket.
std::unique_ptr<Transport> connect_rdma(Socket socket, std::size_t pool_bytes,
                                        const RdmaHints& hints, const Deadline& deadline);

}  // namespace shm_tensor
