#pragma once

#include <memory>
#include <string>
#include <vector>

#include "driver/verbs.h"
#include "transport/rdma/ports.h"

namespace shm_tensor::rdma {

template <typename Resource>
using Owned = std::unique_ptr<Resource, int (*)(Resource*)>;

std::vector<Port> list_ports();
Owned<ibv_context> open_adapter(const std::string& name);
bool is_soft_roce(ibv_context& context);

}  // namespace shm_tensor::rdma
