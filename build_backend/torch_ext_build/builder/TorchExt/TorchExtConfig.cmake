# find_package(TorchExt): imported targets and torch_add_extension() for the planned torch.

if(CMAKE_VERSION VERSION_LESS 3.25)
  message(FATAL_ERROR
    "TorchExt needs CMake 3.25, and this is ${CMAKE_VERSION}. Run: pip install --upgrade cmake")
endif()
if(NOT EXISTS "${CMAKE_CURRENT_LIST_DIR}/TorchExtPlan.cmake")
  message(FATAL_ERROR "TorchExt is set up by the torch_ext_build backend. Run: pip install .")
endif()
if(NOT CMAKE_CXX_COMPILER_LOADED)
  message(FATAL_ERROR "Call project(NAME LANGUAGES CXX) before find_package(TorchExt).")
endif()

cmake_policy(PUSH)
cmake_policy(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/TorchExtPlan.cmake")

if(DEFINED _TorchExt_CONFIGURED_FOR AND NOT _TorchExt_CONFIGURED_FOR STREQUAL _TorchExt_BUILD_KEY)
  message(FATAL_ERROR "This build folder was made for another torch or compiler. "
    "Delete CMakeCache.txt and CMakeFiles in ${CMAKE_BINARY_DIR}, and build again.")
endif()
set(_TorchExt_CONFIGURED_FOR "${_TorchExt_BUILD_KEY}" CACHE INTERNAL "")

# The backend's copy of this package is temporary, and editable installs may configure again.
set(_TorchExt_HOME "${CMAKE_BINARY_DIR}/TorchExt")
if(NOT CMAKE_CURRENT_LIST_DIR STREQUAL _TorchExt_HOME)
  file(REMOVE_RECURSE "${_TorchExt_HOME}")
  file(COPY "${CMAKE_CURRENT_LIST_DIR}/" DESTINATION "${_TorchExt_HOME}")
  set(TorchExt_DIR "${_TorchExt_HOME}" CACHE PATH "The TorchExt package of this build" FORCE)
endif()

include("${_TorchExt_HOME}/TorchExtToolchain.cmake")
include("${_TorchExt_HOME}/TorchExtTargets.cmake")
include("${_TorchExt_HOME}/TorchExtFunctions.cmake")
cmake_policy(POP)
