# The torch-free core. The extension links it, and so do the native tests.

set(SHM_TENSOR_RDMA AUTO CACHE STRING "Build the RDMA transport: AUTO, ON or OFF")
option(SHM_TENSOR_WERROR "Treat warnings as errors" OFF)

add_library(shm_tensor_core STATIC
  os/copy.cpp
  os/fd.cpp
  os/interfaces.cpp
  os/lease.cpp
  os/memory_limit.cpp
  os/nccl_settings.cpp
  os/region.cpp
  os/socket.cpp
  wire/checksum.cpp
  wire/frame.cpp
  driver/cuda.cpp
  transport/control.cpp
  transport/rdma/ports.cpp
  transport/rdma/settings.cpp
  transport/relay/relay.cpp
  transport/shm/shm.cpp
  channel/channel.cpp
  channel/closing.cpp
  channel/connecting.cpp
  channel/eager.cpp
  channel/progress.cpp
  channel/receiver_copying.cpp
  channel/receiver_matching.cpp
  channel/receiver_reporting.cpp
  channel/recorder.cpp
  channel/sender.cpp
  channel/sender_pool.cpp
  channel/snapshot.cpp
  device/device_closing.cpp
  device/device_handshake.cpp
  device/device_link.cpp
  device/gpu.cpp
  device/own_pool.cpp
  device/peer_access.cpp
  device/peer_pool.cpp
  device/staging.cpp
  trace/channel_trace.cpp
  trace/json.cpp
  trace/trace_folder.cpp
  trace/tracer.cpp)

# One translation unit: the standard headers cost more to parse than the code does.
set_target_properties(shm_tensor_core PROPERTIES
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(shm_tensor_core PUBLIC cxx_std_17)
target_include_directories(shm_tensor_core PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_options(shm_tensor_core PUBLIC
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SHM_TENSOR_WERROR}>>:-Werror>")
find_package(Threads REQUIRED)
target_link_libraries(shm_tensor_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

string(TOUPPER "${SHM_TENSOR_RDMA}" rdma)
if(NOT rdma MATCHES "^(AUTO|ON|OFF|1|0|TRUE|FALSE|YES|NO)$")
  message(FATAL_ERROR "SHM_TENSOR_RDMA must be AUTO, ON or OFF, not '${SHM_TENSOR_RDMA}'.")
endif()
find_path(SHM_TENSOR_VERBS_INCLUDE_DIR infiniband/verbs.h)
if(rdma AND SHM_TENSOR_VERBS_INCLUDE_DIR)
  target_sources(shm_tensor_core PRIVATE
    driver/verbs.cpp
    transport/rdma/queue_pair.cpp
    transport/rdma/rdma.cpp)
  target_include_directories(shm_tensor_core SYSTEM PRIVATE "${SHM_TENSOR_VERBS_INCLUDE_DIR}")
  target_compile_definitions(shm_tensor_core PUBLIC SHM_TENSOR_WITH_RDMA)
elseif(rdma AND NOT rdma STREQUAL "AUTO")
  message(FATAL_ERROR "SHM_TENSOR_RDMA=ON needs infiniband/verbs.h. "
    "Install libibverbs-dev (Debian, Ubuntu) or rdma-core-devel (RHEL).")
else()
  target_sources(shm_tensor_core PRIVATE transport/rdma/not_built.cpp)
endif()
