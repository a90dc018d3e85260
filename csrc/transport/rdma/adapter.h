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
// Where a PCI address such as 0000:3B:00.0 lies in the device tree, or empty.
std::string pci_path(std::string address);

}  // namespace shm_tensor::rdma
