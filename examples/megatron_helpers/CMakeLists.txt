cmake_minimum_required(VERSION 3.25)
project(megatron_helpers LANGUAGES CXX)

find_package(TorchExt REQUIRED)

find_file(MEGATRON_HELPERS megatron/core/datasets/helpers.cpp
  PATHS ${TorchExt_SYS_PATH} NO_DEFAULT_PATH NO_CACHE)
if(NOT MEGATRON_HELPERS)
  message(FATAL_ERROR "megatron-core is not installed. Install it, or name a checkout's source: "
    "-C cmake.define.MEGATRON_HELPERS=/path/to/megatron/core/datasets/helpers.cpp")
endif()

torch_add_extension(helpers_cpp "${MEGATRON_HELPERS}" NO_TORCH)
