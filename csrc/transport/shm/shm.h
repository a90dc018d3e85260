#pragma once

#include <memory>

#include "os/socket.h"
#include "transport/transport.h"

namespace shm_tensor {

// Connects through shared memory. Both sides call this on an authenticated Unix socket, over which
// each passes one memfd. `is_lower` is true on exactly one of them.
std::unique_ptr<Transport> connect_shm(Socket socket, std::size_t pool_bytes, bool is_lower,
                                       const Deadline& deadline,
                                       Reservation when = Reservation::kAtOnce);

// Returns a loopback transport, which receives what it sends.
std::unique_ptr<Transport> connect_shm_to_self(std::size_t pool_bytes, Reservation when);

}  // namespace shm_tensor
