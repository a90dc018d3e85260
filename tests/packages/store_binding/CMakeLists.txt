cmake_minimum_required(VERSION 3.25)
project(store_binding LANGUAGES CXX)

find_package(TorchExt REQUIRED)
torch_add_extension(_C module.cpp)
target_compile_options(_C PRIVATE -O0 -Wall -Wextra -Werror)
