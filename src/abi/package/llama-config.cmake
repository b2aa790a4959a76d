# find_package(Llama): the targets that llama.cpp's own package defines, served by Hearth.
get_filename_component(_hearth_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

set(LLAMA_VERSION 1.0.0)
set(LLAMA_SHARED_LIB ON)
set(LLAMA_INCLUDE_DIR "${_hearth_prefix}/include")
set(LLAMA_LIB_DIR "${_hearth_prefix}/lib")
set(LLAMA_BIN_DIR "${_hearth_prefix}/bin")

# A project that found the real ggml first keeps it.
foreach(_hearth_part ggml ggml-base)
  if(NOT TARGET ggml::${_hearth_part})
    add_library(ggml::${_hearth_part} STATIC IMPORTED)
    set_target_properties(ggml::${_hearth_part} PROPERTIES
      IMPORTED_LOCATION "${LLAMA_LIB_DIR}/hearth/ggml/lib${_hearth_part}.a"
      INTERFACE_INCLUDE_DIRECTORIES "${LLAMA_INCLUDE_DIR}")
  endif()
endforeach()

if(NOT TARGET ggml::all)
  add_library(ggml::all INTERFACE IMPORTED)
  target_link_libraries(ggml::all INTERFACE ggml::ggml ggml::ggml-base)
endif()

if(NOT TARGET llama)
  add_library(llama UNKNOWN IMPORTED)
  set_target_properties(llama PROPERTIES
    IMPORTED_LOCATION "${LLAMA_LIB_DIR}/libllama${CMAKE_SHARED_LIBRARY_SUFFIX}"
    INTERFACE_INCLUDE_DIRECTORIES "${LLAMA_INCLUDE_DIR}"
    INTERFACE_LINK_LIBRARIES ggml::all)
endif()

unset(_hearth_part)
unset(_hearth_prefix)
