#pragma once

#include <string>
#include <vector>

#include "scratch.h"
#include "transport/rdma/ports.h"

namespace shm_tensor::testing {

// A host's sysfs tree, and the ports that libibverbs would list there.
class MadeUpHost {
 public:
  // `pci` is a path under /sys/devices.
  rdma::Position add_gpu(const std::string& pci, int numa_node) const {
    tree_.write("devices/" + pci + "/numa_node", std::to_string(numa_node) + "\n");
    return rdma::read_position(tree_.path / "devices" / pci);
  }

  rdma::Port& add_infiniband(const std::string& name, const std::string& pci, int numa_node = -1,
                             int gigabits = 400) {
    const std::string folder = "class/infiniband/" + name;
    tree_.write(folder + "/ports/1/rate", std::to_string(gigabits) + " Gb/sec (4X)\n");
    std::filesystem::create_directory_symlink(add_gpu(pci, numa_node).path,
                                              tree_.path / folder / "device");
    const auto lid = static_cast<std::uint16_t>(ports.size() + 1);
    return ports.emplace_back(rdma::Port{name,
                                         tree_.path / folder,
                                         1,
                                         true,
                                         false,
                                         false,
                                         lid,
                                         5,
                                         {{0, *rdma::parse_ip("fe80::2")}}});
  }

  // As Linux does, it gives each address a version 1 GID and then a version 2 one.
  rdma::Port& add_roce(const std::string& name, const std::string& pci,
                       const std::vector<std::string>& addresses, int numa_node = -1,
                       int gigabits = 400) {
    rdma::Port& port = add_infiniband(name, pci, numa_node, gigabits);
    port.is_ethernet = true;
    port.gids.clear();
    for (std::size_t index = 0; index < 2 * (addresses.size() + 1); ++index) {
      const std::string address = index < 2 ? "fe80::1" : addresses[index / 2 - 1];
      port.gids.push_back({static_cast<int>(index), *rdma::parse_ip(address)});
      tree_.write("class/infiniband/" + name + "/ports/1/gid_attrs/types/" + std::to_string(index),
                  index % 2 == 0 ? "IB/RoCE v1\n" : "RoCE v2\n");
    }
    return port;
  }

  void write_product_data(const std::string& pci, const std::string& data) const {
    tree_.write("devices/" + pci + "/vpd", data);
  }

  std::vector<rdma::Choice> ranked(const rdma::Locality& near = {}) const {
    const NcclSettings without_files(std::vector<std::string>{});
    return rdma::rank_ports(ports, rdma::Settings::read(without_files), near);
  }

  PortList offer(const rdma::Locality& near = {}) const {
    PortList list;
    for (const rdma::Choice& choice : ranked(near)) list.ports.at(list.count++) = choice.info();
    return list;
  }

  std::vector<rdma::Port> ports;

 private:
  Folder tree_;
};

// Eight GPUs, each on a PCI switch with the adapter of its rail, and one more adapter for storage.
struct EightRails : MadeUpHost {
  // With `host` 0 the rails are InfiniBand. Rail 0's adapter is mlx5_`first`.
  explicit EightRails(int host = 0, int first = 0) {
    add_roce("storage", "pci0000:f0/0000:f0:01.0/0000:f1:00.0", {"203.0.113.9"}, 0, 200);
    for (int rail = 0; rail < 8; ++rail) {
      const auto under_switch = [rail](const char* end) {
        std::string path = std::string("pci0000:#0/0000:#0:01.0/0000:#1:00.0/") + end;
        std::replace(path.begin(), path.end(), '#', static_cast<char>('0' + rail));
        return path;
      };
      gpus.push_back(add_gpu(under_switch("0000:#2:00.0/0000:#3:00.0"), rail / 4));
      const std::string name = "mlx5_" + std::to_string((first + rail) % 8);
      const std::string pci = under_switch("0000:#2:01.0/0000:#4:00.0");
      if (host == 0) {
        add_infiniband(name, pci, rail / 4);
      } else {
        add_roce(name, pci, {"10.0." + std::to_string(rail) + "." + std::to_string(host)},
                 rail / 4);
      }
    }
  }

  std::vector<rdma::Position> gpus;
};

}  // namespace shm_tensor::testing
