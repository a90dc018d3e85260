#include "transport/rdma/adapter.h"

#include <algorithm>

#include "os/error.h"

namespace shm_tensor::rdma {
namespace {

using verbs::ibv;

// Returns the adapters, ending with a null entry. The list is null if the kernel has no RDMA.
std::unique_ptr<ibv_device*, void (*)(ibv_device**)> device_list() {
  return {ibv().get_device_list(nullptr), ibv().free_device_list};
}

std::vector<Gid> list_gids(ibv_context& context, int port, int table_size) {
  std::vector<Gid> gids;
  for (int index = 0; index < std::min(table_size, 256); ++index) {
    ibv_gid raw{};
    if (ibv().query_gid(&context, static_cast<std::uint8_t>(port), index, &raw) != 0) continue;
    Gid gid{index};
    std::copy_n(raw.raw, gid.bytes.size(), gid.bytes.begin());
    // An unused entry is zero, or has only the default prefix.
    if (raw.global.interface_id == 0) continue;
    gids.push_back(gid);
  }
  return gids;
}

}  // namespace

std::vector<Port> list_ports() {
  std::vector<Port> ports;
  const auto devices = device_list();
  for (ibv_device** device = devices.get(); device != nullptr && *device != nullptr; ++device) {
    // A container sees every adapter in sysfs, but can open only those passed in.
    const Owned<ibv_context> context(ibv().open_device(*device), ibv().close_device);
    if (!context && errno == EMFILE) throw_errno("open an RDMA adapter");
    ibv_device_attr adapter{};
    if (!context || ibv().query_device(context.get(), &adapter) != 0) continue;
    for (int number = 1; number <= adapter.phys_port_cnt; ++number) {
      ibv_port_attr state{};
      if (ibv().query_port(context.get(), static_cast<std::uint8_t>(number),
                           reinterpret_cast<_compat_ibv_port_attr*>(&state)) != 0) {
        continue;
      }
      ports.push_back({(*device)->name, (*device)->ibdev_path, number,
                       state.state == IBV_PORT_ACTIVE, state.link_layer == IBV_LINK_LAYER_ETHERNET,
                       (state.flags & IBV_QPF_GRH_REQUIRED) != 0, state.lid,
                       static_cast<std::uint8_t>(state.active_mtu),
                       list_gids(*context, number, state.gid_tbl_len)});
    }
  }
  return ports;
}

Owned<ibv_context> open_adapter(const std::string& name) {
  const auto devices = device_list();
  errno = ENODEV;
  for (ibv_device** device = devices.get(); device != nullptr && *device != nullptr; ++device) {
    if (name != (*device)->name) continue;
    Owned<ibv_context> context(ibv().open_device(*device), ibv().close_device);
    if (context) return context;
  }
  throw_errno("open " + name, errno, Fault::kUnavailable);
}

bool is_soft_roce(ibv_context& context) {
  ibv_device_attr adapter{};
  return ibv().query_device(&context, &adapter) == 0 && adapter.vendor_id == 0xffffff;
}

}  // namespace shm_tensor::rdma
