# The core's tests, without torch or Python. `make test-native` builds and runs them.
cmake_minimum_required(VERSION 3.25)
project(shm_tensor_native_tests LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "The value for -fsanitize=")
option(FUZZ "Build the libFuzzer target; needs clang" OFF)
set(SHM_TENSOR_WERROR ON CACHE BOOL "")
set(CMAKE_CXX_EXTENSIONS OFF)

if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${SANITIZE})
endif()
add_subdirectory(../../csrc core)
add_subdirectory(../cuda_stand_in cuda_stand_in)

find_path(DOCTEST_INCLUDE_DIR doctest/doctest.h)
if(NOT DOCTEST_INCLUDE_DIR)
  message(FATAL_ERROR "The native tests need doctest: apt-get install doctest-dev")
endif()
add_executable(native_tests
  main.cpp
  test_allocator.cpp
  test_checksum.cpp
  test_conformance.cpp
  test_connecting.cpp
  test_device.cpp
  test_device_closing.cpp
  test_eager.cpp
  test_faults.cpp
  test_handshake.cpp
  test_matching.cpp
  test_memory_limit.cpp
  test_nccl_settings.cpp
  test_ports.cpp
  test_region.cpp
  test_relay.cpp
  test_wire.cpp)
set_target_properties(native_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(native_tests SYSTEM PRIVATE "${DOCTEST_INCLUDE_DIR}")
target_compile_definitions(native_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(native_tests PRIVATE shm_tensor_core cuda_stand_in)
if(SHM_TENSOR_RDMA STREQUAL "ON")
  target_sources(native_tests PRIVATE test_verbs.cpp)
endif()

if(NOT SANITIZE)
  set(programs ../rdma/cut_link.cpp ../../benchmarks/rdma_stream.cpp
    ../../benchmarks/copy_strategies.cpp)
endif()
foreach(source IN LISTS programs)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE shm_tensor_core)
endforeach()

# Relacy replaces operator new, and switches stacks with longjmp.
add_executable(check_rings EXCLUDE_FROM_ALL ../memory_model/check_rings.cpp)
target_include_directories(check_rings PRIVATE ../../csrc)
target_compile_features(check_rings PRIVATE cxx_std_17)
target_compile_options(check_rings PRIVATE -O1 -fno-sized-deallocation -U_FORTIFY_SOURCE)

if(FUZZ)
  target_compile_options(shm_tensor_core PRIVATE -fsanitize=fuzzer-no-link)
  add_executable(fuzz_wire fuzz_wire.cpp)
  target_compile_options(fuzz_wire PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz_wire PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_wire PRIVATE shm_tensor_core)
endif()

# Compiling it is the test.
find_path(CUDA_INCLUDE_DIR cuda.h HINTS "$ENV{CUDA_HOME}/include" /usr/local/cuda/include)
if(CUDA_INCLUDE_DIR)
  add_library(driver_declarations OBJECT driver_declarations.cpp)
  target_include_directories(driver_declarations SYSTEM PRIVATE "${CUDA_INCLUDE_DIR}")
  target_link_libraries(driver_declarations PRIVATE shm_tensor_core)
else()
  message(STATUS "No cuda.h, so the driver's declarations are not checked")
endif()
