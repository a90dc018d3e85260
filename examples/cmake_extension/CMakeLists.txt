cmake_minimum_required(VERSION 3.25)
project(scaled_add LANGUAGES CXX)

find_package(TorchExt REQUIRED)
torch_add_extension(_C csrc/ops.cpp csrc/kernels.cu)
