#pragma once

#include <string>

// Reads facts about adapters and GPUs that only sysfs has.
namespace shm_tensor::rdma {

// Where a PCI device sits. Unknown parts keep their defaults.
struct Position {
  std::string path;  // Under /sys/devices.
  int numa_node = -1;
};

// Reads a device's position. `device` is a link such as /sys/bus/pci/devices/0000:3b:00.0.
Position read_position(const std::string& device);

// These take an adapter's folder, such as /sys/class/infiniband/mlx5_0.
double read_gigabits(const std::string& adapter, int port);
bool is_roce_v2(const std::string& adapter, int port, int gid_index);
// Whether the adapter only manages NVSwitches, by its product data. Only root can read that.
bool manages_switches(const std::string& adapter);

}  // namespace shm_tensor::rdma
