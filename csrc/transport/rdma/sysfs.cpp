#include "transport/rdma/sysfs.h"

#include <climits>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>

namespace shm_tensor::rdma {
namespace {

std::string port_folder(const std::string& adapter, int port) {
  return adapter + "/ports/" + std::to_string(port);
}

}  // namespace

Position read_position(const std::string& device) {
  char resolved[PATH_MAX];
  if (::realpath(device.c_str(), resolved) == nullptr) return {};
  Position position{resolved};
  std::ifstream(device + "/numa_node") >> position.numa_node;
  return position;
}

double read_gigabits(const std::string& adapter, int port) {
  double rate = 0;
  std::ifstream(port_folder(adapter, port) + "/rate") >> rate;  // "400 Gb/sec (4X NDR)"
  return rate;
}

bool is_roce_v2(const std::string& adapter, int port, int gid_index) {
  std::string type;
  std::getline(
      std::ifstream(port_folder(adapter, port) + "/gid_attrs/types/" + std::to_string(gid_index)),
      type);
  return type == "RoCE v2";
}

bool manages_switches(const std::string& adapter) {
  // Cached, because the kernel fetches the data from the firmware four bytes at a time.
  static std::mutex mutex;
  static std::map<std::string, bool> known;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = known.try_emplace(adapter);
  if (is_new) {
    std::string data(1024, '\0');
    std::ifstream(adapter + "/device/vpd").read(data.data(), std::streamsize{1024});
    entry->second = data.find("SMDL=SW_MNG") != std::string::npos;
  }
  return entry->second;
}

}  // namespace shm_tensor::rdma
