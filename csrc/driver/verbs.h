#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>

// The libibverbs calls that we load. Posting, polling and arming are inline functions of the
// header, and need no symbol.
namespace shm_tensor::verbs {

// clang-format off
#define SHM_TENSOR_VERBS_CALLS(X)          \
  X(fork_init, "IBVERBS_1.1")              \
  X(get_device_list, "IBVERBS_1.1")        \
  X(free_device_list, "IBVERBS_1.1")       \
  X(open_device, "IBVERBS_1.1")            \
  X(close_device, "IBVERBS_1.1")           \
  X(query_device, "IBVERBS_1.1")           \
  X(query_port, "IBVERBS_1.1")             \
  X(query_gid, "IBVERBS_1.1")              \
  X(alloc_pd, "IBVERBS_1.1")               \
  X(dealloc_pd, "IBVERBS_1.1")             \
  X(reg_mr, "IBVERBS_1.1")                 \
  X(dereg_mr, "IBVERBS_1.1")               \
  X(create_comp_channel, "IBVERBS_1.0")    \
  X(destroy_comp_channel, "IBVERBS_1.0")   \
  X(create_cq, "IBVERBS_1.1")              \
  X(destroy_cq, "IBVERBS_1.1")             \
  X(get_cq_event, "IBVERBS_1.1")           \
  X(ack_cq_events, "IBVERBS_1.1")          \
  X(create_qp, "IBVERBS_1.1")              \
  X(modify_qp, "IBVERBS_1.1")              \
  X(destroy_qp, "IBVERBS_1.1")             \
  X(wc_status_str, "IBVERBS_1.1")
// clang-format on

// An access flag for reg_mr_iova2. A driver that does not know it ignores it.
constexpr unsigned kAccessRelaxedOrdering = 1 << 20;

struct Calls {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SHM_TENSOR_DECLARE(name, version) decltype(&::ibv_##name) name = nullptr;
  SHM_TENSOR_VERBS_CALLS(SHM_TENSOR_DECLARE)
#undef SHM_TENSOR_DECLARE
  // Null before rdma-core 28, whose header lacks it too.
  ibv_mr* (*reg_mr_iova2)(ibv_pd*, void*, std::size_t, std::uint64_t, unsigned) = nullptr;
};

// Loads libibverbs on the first call. Throws kUnavailable without it. Tests replace entries.
Calls& ibv();

}  // namespace shm_tensor::verbs
