# Imported targets, made from probed paths. Their headers count as system headers.

if(TARGET TorchExt::abi)
  return()
endif()

add_library(TorchExt::abi INTERFACE IMPORTED GLOBAL)
target_compile_definitions(TorchExt::abi INTERFACE "${_TorchExt_ABI_DEFINITION}")
target_compile_features(TorchExt::abi INTERFACE cxx_std_${_TorchExt_CXX_STANDARD})

add_library(TorchExt::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(TorchExt::torch INTERFACE
  ${_TorchExt_TORCH_INCLUDE_DIRS} ${_TorchExt_PYTHON_INCLUDE_DIRS})
target_compile_definitions(TorchExt::torch INTERFACE ${_TorchExt_PYBIND11_DEFINITIONS})
target_link_libraries(TorchExt::torch INTERFACE TorchExt::abi)
# A module that uses nothing of CUDA must load under a CPU torch too.
target_link_options(TorchExt::torch INTERFACE "$<HOST_LINK:LINKER:--as-needed>")

set(_TorchExt_libraries torch_python torch torch_cpu c10)
if(TorchExt_WITH_CUDA)
  list(APPEND _TorchExt_libraries torch_cuda c10_cuda)
endif()
foreach(_TorchExt_name IN LISTS _TorchExt_libraries)
  set(_TorchExt_library "${_TorchExt_TORCH_ROOT}/lib/lib${_TorchExt_name}.so")
  if(EXISTS "${_TorchExt_library}")
    target_link_libraries(TorchExt::torch INTERFACE "${_TorchExt_library}")
  endif()
endforeach()

if(TorchExt_WITH_CUDA)
  if("cuda_std_${_TorchExt_CXX_STANDARD}" IN_LIST CMAKE_CUDA_COMPILE_FEATURES)
    target_compile_features(TorchExt::abi INTERFACE cuda_std_${_TorchExt_CXX_STANDARD})
  else()  # CMake before 3.25.2 does not know that nvcc has C++20
    target_compile_options(TorchExt::abi INTERFACE
      "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++${_TorchExt_CXX_STANDARD}>")
  endif()
  target_include_directories(TorchExt::torch INTERFACE ${_TorchExt_CUDA_INCLUDE_DIRS})
  # torch's headers call constexpr host functions in device code, and bring their own half types.
  target_compile_options(TorchExt::torch INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  foreach(_TorchExt_name HALF_OPERATORS HALF_CONVERSIONS HALF2_OPERATORS BFLOAT16_CONVERSIONS)
    target_compile_definitions(TorchExt::torch INTERFACE
      "$<$<COMPILE_LANGUAGE:CUDA>:__CUDA_NO_${_TorchExt_name}__>")
  endforeach()
endif()
