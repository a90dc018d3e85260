cmake_minimum_required(VERSION 3.25)
project(shm_tensor LANGUAGES CXX)

find_package(TorchExt REQUIRED)

add_subdirectory(csrc)
target_link_libraries(shm_tensor_core PUBLIC TorchExt::abi)

file(GLOB sources CONFIGURE_DEPENDS csrc/endpoint/*.cpp csrc/c10d/*.cpp csrc/python/*.cpp)
torch_add_extension(_C ${sources} csrc/kernels/copy_checksum.cu DESTINATION shm_tensor)
# Compiled together, since torch's headers cost more to parse than all of these files do.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(csrc/kernels/copy_checksum.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(_C PRIVATE shm_tensor_core)
if(TorchExt_WITH_CUDA)
  target_compile_definitions(_C PRIVATE SHM_TENSOR_WITH_CUDA)
endif()

# -O3 only compiles slower: the hot loops are memcpy and hand-written vectors, all in the core. The
# module is mostly torch's and pybind11's templates, which take a third longer at any higher level.
set(release "$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:Release>>")
target_compile_options(shm_tensor_core PRIVATE "$<${release}:-O2>")
target_compile_options(_C PRIVATE "$<${release}:-Og>")
