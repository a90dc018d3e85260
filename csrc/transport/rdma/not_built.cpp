// Takes the place of the RDMA transport in a build without the verbs headers.

#include "os/error.h"
#include "transport/rdma/rdma.h"

namespace shm_tensor {

std::string describe_rdma_port(const RdmaHints&) {
  throw Error(Fault::kUnavailable, "shm-tensor was built without the verbs headers",
              "Install libibverbs-dev (Debian, "
              "Ubuntu) or rdma-core-devel (RHEL), and build it again");
}

RdmaConnection connect_rdma(Socket, std::size_t, const RdmaHints& hints, bool, const Deadline&) {
  return {nullptr, describe_rdma_port(hints)};
}

}  // namespace shm_tensor
