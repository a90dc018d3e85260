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

  if(arg_NO_TORCH)
    _torch_ext_use_pybind11(${name})
  else()
    _torch_ext_use_torch(${name} "${arg_DESTINATION}")
  endif()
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
  # The backend writes the stamp beside it, once it has read the finished module.
  install(FILES "${CMAKE_BINARY_DIR}/TorchExt/_torch_guard.py" DESTINATION "${destination}")
  # An editable install that rebuilds itself goes to a folder outside the wheel.
  install(CODE [[
    if(DEFINED ENV{_TORCH_EXT_BUILD_JOURNAL})
      file(APPEND "$ENV{_TORCH_EXT_BUILD_JOURNAL}/prefix" "${CMAKE_INSTALL_PREFIX}\n")
    endif()]])
endfunction()
