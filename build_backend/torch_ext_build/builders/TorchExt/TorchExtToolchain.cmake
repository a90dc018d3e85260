# Compilers and options for every target of the project.

if(TorchExt_WITH_CUDA)
  if(NOT CMAKE_CUDA_COMPILER_LOADED)
    set(CMAKE_CUDA_COMPILER "${_TorchExt_NVCC}")
    set(CMAKE_CUDA_HOST_COMPILER "${_TorchExt_CUDA_HOST_COMPILER}")
    # CMake's test of the compiler needs only one architecture.
    list(GET _TorchExt_CUDA_ARCHITECTURES 0 CMAKE_CUDA_ARCHITECTURES)
    string(REGEX REPLACE "[af]-" "-" CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
    # The nvcc of NVIDIA's wheels looks for its runtime in lib64, but the wheels put it in lib.
    if(NOT EXISTS "${_TorchExt_CUDA_ROOT}/lib64")
      string(JOIN ":" _TorchExt_path "${_TorchExt_CUDA_ROOT}/lib" $ENV{LIBRARY_PATH})
      set(ENV{LIBRARY_PATH} "${_TorchExt_path}")
      add_link_options("-L${_TorchExt_CUDA_ROOT}/lib")  # link_directories() drops it as implied
    endif()
    enable_language(CUDA)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${_TorchExt_CUDA_ARCHITECTURES}")
  set(CUDAToolkit_ROOT "${_TorchExt_CUDA_ROOT}")
endif()

# Without a base folder, ccache misses every source that is generated in a temporary build folder.
if(_TorchExt_COMPILER_CACHE MATCHES "/ccache$" AND NOT DEFINED ENV{CCACHE_BASEDIR})
  list(PREPEND _TorchExt_COMPILER_CACHE env "CCACHE_BASEDIR=${CMAKE_BINARY_DIR}")
endif()
foreach(_TorchExt_language C CXX CUDA)
  if(_TorchExt_COMPILER_CACHE AND NOT DEFINED CMAKE_${_TorchExt_language}_COMPILER_LAUNCHER)
    set(CMAKE_${_TorchExt_language}_COMPILER_LAUNCHER "${_TorchExt_COMPILER_CACHE}")
  endif()
endforeach()

if(NOT DEFINED CMAKE_CXX_SCAN_FOR_MODULES)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)  # would preprocess torch's headers a second time
endif()

# __FILE__ would put the builder's folders into the wheel, and make two builds differ.
foreach(_TorchExt_map "${CMAKE_SOURCE_DIR}=." "${_TorchExt_TORCH_ROOT}=torch")
  if(NOT _TorchExt_map MATCHES "[>,]")
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fmacro-prefix-map=${_TorchExt_map}>")
  endif()
  # nvcc hands this option to a shell without quoting it.
  if(_TorchExt_map MATCHES "^[-+=./_A-Za-z0-9]+$")
    add_compile_options(
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fmacro-prefix-map=${_TorchExt_map}>")
  endif()
endforeach()
