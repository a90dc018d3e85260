#include "transport/rdma/queue_pair.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <thread>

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

template <typename Resource>
Owned<Resource> own(Resource* made, int (*destroy)(Resource*), const char* action) {
  if (made == nullptr) throw_errno(action, errno, Fault::kUnavailable);
  return {made, destroy};
}

ibv_qp* create_qp(ibv_pd* domain, ibv_cq* cq, std::uint32_t sends, std::uint32_t receives) {
  ibv_qp_init_attr wanted{};
  wanted.send_cq = cq;
  wanted.recv_cq = cq;
  wanted.qp_type = IBV_QPT_RC;
  wanted.cap = {sends, receives, 1, 1, 0};
  return ibv().create_qp(domain, &wanted);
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

QueuePair::QueuePair(const Choice& choice, const Settings& settings, std::uint32_t sends,
                     std::uint32_t receives)
    : choice_(choice),
      settings_(settings),
      // A fresh sequence number rejects late packets of an earlier connection with this QP number.
      first_packet_(static_cast<std::uint32_t>(Clock::now().time_since_epoch().count()) & 0xffffff),
      context_(open_adapter(choice.port.adapter)),
      domain_(own(ibv().alloc_pd(context_.get()), ibv().dealloc_pd, "create a protection domain")),
      events_(own(ibv().create_comp_channel(context_.get()), ibv().destroy_comp_channel,
                  "create a completion channel")),
      // Room for every request: a failure completes them all at once, and an overrun is fatal.
      cq_(own(ibv().create_cq(context_.get(), static_cast<int>(sends + receives), nullptr,
                              events_.get(), 0),
              ibv().destroy_cq, "create a completion queue (see `ulimit -l`)")),
      qp_(own(create_qp(domain_.get(), cq_.get(), sends, receives), ibv().destroy_qp,
              "create a reliable-connection queue pair (AWS EFA has none)")) {
  if (::fcntl(events_->fd, F_SETFL, O_NONBLOCK) != 0) throw_errno("set up a completion channel");
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = static_cast<std::uint8_t>(choice.port.number);
  attributes.pkey_index = static_cast<std::uint16_t>(settings.partition_index);
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
         "set up a queue pair (see NCCL_IB_PKEY)");
}

const ibv_mr& QueuePair::register_memory(std::byte* bytes, std::size_t size, int access,
                                         std::size_t total) {
  // NCCL calls this too, and it works only before the process's first registration.
  ibv().fork_init();
  // Relaxed ordering is safe, because bytes are read only after their completion.
  ibv_mr* region =
      settings_.relaxed_ordering && ibv().reg_mr_iova2 != nullptr
          ? ibv().reg_mr_iova2(domain_.get(), bytes, size, reinterpret_cast<std::uintptr_t>(bytes),
                               access | verbs::kAccessRelaxedOrdering)
          : ibv().reg_mr(domain_.get(), bytes, size, access);
  if (region != nullptr) {
    // libibverbs may unmap registered memory in forked children. Shared pages do not need that, and
    // a DataLoader worker may read a received tensor.
    ::madvise(bytes, size, MADV_DOFORK);
    return *memory_.emplace_back(region, ibv().dereg_mr);
  }
  const int code = errno;
  rlimit limit{};
  if ((code == ENOMEM || code == EPERM) && ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
      limit.rlim_cur != RLIM_INFINITY) {
    throw Error(Fault::kUnavailable,
                "each RDMA channel locks " + bytes_text(total) + " of memory, but the memlock " +
                    "limit is " + bytes_text(limit.rlim_cur),
                "Raise it (`ulimit -l unlimited`, or `docker run --ulimit memlock=-1`), or "
                "pass a smaller pool_bytes");
  }
  throw_errno("register " + bytes_text(size) + " with " + choice_.port.adapter, code,
              Fault::kUnavailable);
}

QueuePairInfo QueuePair::info(const ibv_mr& target) const {
  return {reinterpret_cast<std::uintptr_t>(target.addr), target.rkey, qp_->qp_num, first_packet_};
}

void QueuePair::connect(const PortInfo& port, const QueuePairInfo& peer,
                        const Deadline& try_deadline) {
  ibv_qp_attr receiving{};
  receiving.qp_state = IBV_QPS_RTR;
  receiving.path_mtu = static_cast<ibv_mtu>(std::min(port.mtu, choice_.port.mtu));
  receiving.dest_qp_num = peer.queue_pair;
  receiving.rq_psn = static_cast<std::uint32_t>(peer.first_packet);
  receiving.max_dest_rd_atomic = 1;
  receiving.min_rnr_timer = 12;  // 0.64 ms; the default, 0, means 655 ms.
  ibv_ah_attr& path = receiving.ah_attr;
  path.port_num = static_cast<std::uint8_t>(choice_.port.number);
  path.sl = static_cast<std::uint8_t>(settings_.service_level);
  const Route route = route_between(choice_.info(), port);
  path.dlid = route.lid;
  if (route.is_global) {
    path.is_global = 1;
    std::copy(port.gid.begin(), port.gid.end(), path.grh.dgid.raw);
    path.grh.sgid_index = static_cast<std::uint8_t>(choice_.gid.index);
    path.grh.hop_limit = 255;
    path.grh.traffic_class = static_cast<std::uint8_t>(settings_.traffic_class);
  }
  modify(receiving,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         "reach the peer's adapter (see NCCL_IB_HCA and NCCL_IB_GID_INDEX)", try_deadline);

  ibv_qp_attr sending{};
  sending.qp_state = IBV_QPS_RTS;
  sending.timeout = static_cast<std::uint8_t>(settings_.timeout);
  // With 7, Soft-RoCE never gives up.
  sending.retry_cnt =
      static_cast<std::uint8_t>(std::min(settings_.retries, is_soft_roce(*context_) ? 6 : 7));
  sending.rnr_retry = 7;
  sending.sq_psn = first_packet_;
  sending.max_rd_atomic = 1;
  modify(sending,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC,
         "start a queue pair");
}

void QueuePair::modify(ibv_qp_attr& attributes, int mask, const char* action,
                       const Deadline& try_deadline) {
  while (const int code = ibv().modify_qp(qp_.get(), &attributes, mask | IBV_QP_STATE)) {
    // On RoCE this looks up the neighbour, which can time out when a whole job starts at once.
    if (code != ETIMEDOUT || try_deadline.expired()) {
      throw_errno(action + (" on " + choice_.text()), code, Fault::kUnavailable);
    }
    std::this_thread::sleep_for(try_deadline.slice());
  }
}

void QueuePair::acknowledge_events() {
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  while (ibv().get_cq_event(events_.get(), &cq, &context) == 0) ibv().ack_cq_events(cq, 1);
}

}  // namespace shm_tensor::rdma
