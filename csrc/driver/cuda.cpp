#include "driver/cuda.h"

#include "os/library.h"

namespace shm_tensor::cuda {

const Driver& load_driver() {
  static const Driver driver = [] {
    const Library library("libcuda.so.1",
                          "GPU tensors need NVIDIA's driver; on other GPUs, send tensor.cpu()");
    Driver table;
#define SHM_TENSOR_BIND(name, parameters) library.bind(table.name, #name);
    SHM_TENSOR_CUDA_CALLS(SHM_TENSOR_BIND)
#undef SHM_TENSOR_BIND
    return table;
  }();
  return driver;
}

}  // namespace shm_tensor::cuda
