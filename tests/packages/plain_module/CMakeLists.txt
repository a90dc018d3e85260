cmake_minimum_required(VERSION 3.25)
project(plain_module LANGUAGES CXX)

find_package(TorchExt REQUIRED)
add_library(core STATIC core.cpp)
set_target_properties(core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(core PUBLIC TorchExt::abi)
torch_add_extension(_C module.cpp)
target_link_libraries(_C PRIVATE core)
