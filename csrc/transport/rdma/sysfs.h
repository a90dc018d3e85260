#pragma once

#include <string>

// What only sysfs tells about adapters and GPUs.
namespace shm_tensor::rdma {

// Where a PCI device sits. Unknown parts keep their defaults.
struct Position {
  std::string path;  // Under /sys/devices.
  int numa_node = -1;
};

// `device` is a link to the device's folder, such as /sys/bus/pci/devices/0000:3b:00.0.
Position read_position(const std::string& device);

// These take an adapter's folder, such as /sys/class/infiniband/mlx5_0.
double read_gigabits(const std::string& adapter, int port);
bool is_roce_v2(const std::string& adapter, int port, int gid_index);
// Whether its product data says that it only manages NVSwitches. Only root may read that.
bool manages_switches(const std::string& adapter);

}  // namespace shm_tensor::rdma
