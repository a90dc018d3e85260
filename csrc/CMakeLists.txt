# The torch-free core. The extension links it, and so do the native tests.

set(SHM_TENSOR_RDMA AUTO CACHE STRING "Build the RDMA transport: AUTO, ON or OFF")
option(SHM_TENSOR_WERROR "Treat warnings as errors" OFF)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}"
  os/*.cpp wire/*.cpp driver/*.cpp transport/*.cpp channel/*.cpp device/*.cpp trace/*.cpp)
# One of these two sets is added below, by whether the verbs headers are there.
set(with_verbs driver/verbs.cpp transport/rdma/queue_pair.cpp transport/rdma/rdma.cpp)
set(without_verbs transport/rdma/not_built.cpp)
list(REMOVE_ITEM core_sources ${with_verbs} ${without_verbs})
add_library(shm_tensor_core STATIC ${core_sources})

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
  target_sources(shm_tensor_core PRIVATE ${with_verbs})
  target_include_directories(shm_tensor_core SYSTEM PRIVATE "${SHM_TENSOR_VERBS_INCLUDE_DIR}")
  target_compile_definitions(shm_tensor_core PUBLIC SHM_TENSOR_WITH_RDMA)
elseif(rdma AND NOT rdma STREQUAL "AUTO")
  message(FATAL_ERROR "SHM_TENSOR_RDMA=ON needs infiniband/verbs.h. "
    "Install libibverbs-dev (Debian, Ubuntu) or rdma-core-devel (RHEL).")
else()
  target_sources(shm_tensor_core PRIVATE ${without_verbs})
endif()
