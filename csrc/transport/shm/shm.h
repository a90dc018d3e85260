#pragma once

#include <memory>

#include "os/socket.h"
#include "transport/transport.h"

namespace shm_tensor {

// Both sides call this on an authenticated Unix socket. Each makes one memfd and passes it over.
std::unique_ptr<Transport> connect_shm(Socket socket, std::size_t pool_bytes,
                                       const Deadline& deadline);

}  // namespace shm_tensor
