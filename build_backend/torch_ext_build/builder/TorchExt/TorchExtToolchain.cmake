# Compilers for every target of the project. Their commands pass through the backend's launcher.

if(TorchExt_WITH_CUDA)
  if(NOT CMAKE_CUDA_COMPILER_LOADED)
    set(CMAKE_CUDA_COMPILER "${_TorchExt_CUDA_ROOT}/bin/nvcc")
    # CMake's test of the compiler needs only one architecture.
    list(GET _TorchExt_CUDA_ARCHITECTURES 0 CMAKE_CUDA_ARCHITECTURES)
    string(REGEX REPLACE "[af]-" "-" CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
    enable_language(CUDA)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${_TorchExt_CUDA_ARCHITECTURES}")
  set(CUDAToolkit_ROOT "${_TorchExt_CUDA_ROOT}")
endif()

if(NOT DEFINED CMAKE_CXX_SCAN_FOR_MODULES)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)  # would preprocess torch's headers a second time
endif()
