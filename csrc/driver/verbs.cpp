#include "driver/verbs.h"

#include "os/library.h"

namespace shm_tensor::verbs {

Calls& ibv() {
  static Calls calls = [] {
    const Library library("libibverbs.so.1",
                          "Install libibverbs1 and ibverbs-providers (Debian, Ubuntu) or "
                          "libibverbs (RHEL)");
    Calls table;
#define SHM_TENSOR_BIND(name, version) library.bind(table.name, "ibv_" #name, version);
    SHM_TENSOR_VERBS_CALLS(SHM_TENSOR_BIND)
#undef SHM_TENSOR_BIND
    library.try_bind(table.reg_mr_iova2, "ibv_reg_mr_iova2", "IBVERBS_1.8");
    return table;
  }();
  return calls;
}

}  // namespace shm_tensor::verbs
