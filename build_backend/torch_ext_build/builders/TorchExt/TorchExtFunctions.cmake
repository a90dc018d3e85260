# torch_add_extension(NAME sources... [DESTINATION package/dir] [NO_TORCH])

function(torch_add_extension name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_TORCH" "DESTINATION" "")
  set(sources ${arg_UNPARSED_ARGUMENTS})
  if(NOT TorchExt_WITH_CUDA)
    list(FILTER sources EXCLUDE REGEX "\\.cu$")
  endif()
  if(arg_KEYWORDS_MISSING_VALUES OR NOT arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR
      "Usage: torch_add_extension(NAME sources... [DESTINATION package/dir] [NO_TORCH])")
  elseif(NOT sources)
    message(FATAL_ERROR "${name} has only CUDA sources, but CUDA is off: ${_TorchExt_WHY_NO_CUDA}.")
  endif()
  if(NOT DEFINED arg_DESTINATION)
    set(arg_DESTINATION "${SKBUILD_PROJECT_NAME}")
  endif()

  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES
    PREFIX ""
    SUFFIX "${_TorchExt_MODULE_SUFFIX}"
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH_USE_LINK_PATH OFF)
  set_property(TARGET ${name} APPEND PROPERTY INSTALL_RPATH "$ORIGIN")
  target_compile_definitions(${name} PRIVATE TORCH_EXTENSION_NAME=${name})
  if(SKBUILD_SABI_VERSION MATCHES "^3\\.([0-9]+)$")  # wheel.py-api asks for Python's stable ABI
    math(EXPR version "0x03000000 + (${CMAKE_MATCH_1} << 16)" OUTPUT_FORMAT HEXADECIMAL)
    target_compile_definitions(${name} PRIVATE Py_LIMITED_API=${version})
    set_target_properties(${name} PROPERTIES SUFFIX ".${SKBUILD_SOABI}.so")
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION "${arg_DESTINATION}")

  if(DEFINED ENV{SOURCE_DATE_EPOCH})
    _torch_ext_make_nvcc_repeatable(${sources})
  endif()
  if(arg_NO_TORCH)
    _torch_ext_use_pybind11(${name})
  else()
    _torch_ext_use_torch(${name} "${arg_DESTINATION}")
  endif()
endfunction()

# nvcc hashes a source's full path into the names in its anonymous namespaces, and has no
# documented way to stop that. So only builds that ask for identical wheels get these options.
function(_torch_ext_make_nvcc_repeatable)
  set(sources ${ARGN})
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    cmake_path(RELATIVE_PATH path BASE_DIRECTORY "${CMAKE_SOURCE_DIR}")
    string(MD5 id "${path}")
    set(options -Xcudafe=--orig_src_path_name=${id} -Xcicc=--orig_src_path_name=${id})
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
      list(APPEND options -frandom-seed=file-${id})
    endif()
    set_property(SOURCE "${source}" APPEND PROPERTY COMPILE_OPTIONS ${options})
  endforeach()
endfunction()

function(_torch_ext_use_pybind11 name)
  if(NOT _TorchExt_PYBIND11_INCLUDE_DIR)
    message(FATAL_ERROR "${name} needs pybind11. Add it to [build-system] requires; "
      "without build isolation, run: ${_TorchExt_INSTALL_PYBIND11}")
  endif()
  target_include_directories(${name} SYSTEM PRIVATE
    "${_TorchExt_PYBIND11_INCLUDE_DIR}" ${_TorchExt_PYTHON_INCLUDE_DIRS})
  target_compile_features(${name} PRIVATE cxx_std_17)
endfunction()

function(_torch_ext_use_torch name destination)
  target_link_libraries(${name} PRIVATE TorchExt::torch)
  # First, so that no other pybind11 on the include path (conda's) hides torch's own.
  target_include_directories(${name} SYSTEM BEFORE PRIVATE ${_TorchExt_TORCH_INCLUDE_DIRS})
  if(_TorchExt_CUDART_SHARED)
    set_target_properties(${name} PROPERTIES CUDA_RUNTIME_LIBRARY None)
    target_link_libraries(${name} PRIVATE "${_TorchExt_CUDART_SHARED}")
  endif()

  # With torch in the same site-packages, the module loads even before torch is imported.
  file(RELATIVE_PATH torch_lib "/site/${destination}" "/site/torch/lib")
  set_property(TARGET ${name} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${torch_lib}")

  get_property(guarded GLOBAL PROPERTY _TorchExt_GUARDED_FOLDERS)
  if(NOT guarded)
    # Whether there is CUDA code is known only when every target has its sources.
    cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL _torch_ext_install_guards)
  endif()
  set_property(GLOBAL APPEND PROPERTY _TorchExt_GUARDED_FOLDERS "${destination}")
endfunction()

function(_torch_ext_install_guards)
  set(variant without-cuda)
  _torch_ext_has_cuda_code("${CMAKE_SOURCE_DIR}" has_cuda_code)
  if(has_cuda_code)
    set(variant with-cuda)
  endif()
  get_property(folders GLOBAL PROPERTY _TorchExt_GUARDED_FOLDERS)
  list(REMOVE_DUPLICATES folders)
  foreach(folder IN LISTS folders)
    install(DIRECTORY "${CMAKE_BINARY_DIR}/TorchExt/${variant}/" DESTINATION "${folder}")
  endforeach()
endfunction()

function(_torch_ext_has_cuda_code directory result)
  set(${result} TRUE PARENT_SCOPE)
  get_property(targets DIRECTORY "${directory}" PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(sources ${target} SOURCES)
    get_target_property(libraries ${target} LINK_LIBRARIES)
    if(sources MATCHES "\\.cu(>|;|$)" OR libraries MATCHES "CUDA::")
      return()
    endif()
  endforeach()
  get_property(children DIRECTORY "${directory}" PROPERTY SUBDIRECTORIES)
  foreach(child IN LISTS children)
    _torch_ext_has_cuda_code("${child}" found)
    if(found)
      return()
    endif()
  endforeach()
  set(${result} FALSE PARENT_SCOPE)
endfunction()
