#include "python/module.h"

#include "endpoint/endpoint.h"

PYBIND11_MODULE(_C, module) {
  using namespace shm_tensor;
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.attr("MAX_POOL_BYTES") = kMaxPoolBytes;
  module.attr("LAST_CHANCE_SECONDS") = Endpoint::kLastChanceSeconds;
#ifdef SHM_TENSOR_WITH_RDMA
  module.attr("WITH_RDMA") = true;
#else
  module.attr("WITH_RDMA") = false;
#endif
  bind_interpreter(module);
  bind_endpoint(module);
  bind_handshake(module);
  bind_tracing(module);
  bind_backend(module);
}
