#pragma once

#include <memory>
#include <string>

#include "os/socket.h"
#include "transport/transport.h"

namespace shm_tensor {

// Where this rank runs, for the choice of a port. The strings may be empty.
struct RdmaHints {
  std::string gpu_pci_address;
  std::string ip;
  unsigned local_rank = 0;
};

struct RdmaConnection {
  std::unique_ptr<Transport> transport;
  std::string ports;  // Such as "mlx5_0:1 to mlx5_7:1".
};

// Names the port that a connection would try first. Throws kUnavailable if there is none.
std::string describe_rdma_port(const RdmaHints& hints);

// Tries pairs of ports until one carries a test message. Both sides call it on an authenticated
// socket, and exactly one of them leads.
RdmaConnection connect_rdma(Socket socket, std::size_t pool_bytes, const RdmaHints& hints,
                            bool leads, const Deadline& deadline);

}  // namespace shm_tensor
