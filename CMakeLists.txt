cmake_minimum_required(VERSION 3.25)
project(shm_tensor LANGUAGES CXX)

find_package(TorchExt REQUIRED)

add_subdirectory(csrc)
target_link_libraries(shm_tensor_core PUBLIC TorchExt::abi)

torch_add_extension(_C csrc/binding/module.cpp csrc/kernels/copy_checksum.cu DESTINATION shm_tensor)
target_link_libraries(_C PRIVATE shm_tensor_core)
if(TorchExt_WITH_CUDA)
  target_compile_definitions(_C PRIVATE SHM_TENSOR_WITH_CUDA)
endif()

# -O3 only compiles slower: the hot loops are memcpy and hand-written vectors.
foreach(target _C shm_tensor_core)
  target_compile_options(${target} PRIVATE "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:Release>>:-O2>")
endforeach()
