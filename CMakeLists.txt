cmake_minimum_required(VERSION 3.24)
project(fastexit LANGUAGES CXX)

include(cmake/Cuda.cmake)
include(cmake/Kernels.cmake)

if(FASTEXIT_WITH_CUDA)
  target_sources(_native PRIVATE ${FASTEXIT_CUDA_SOURCES})
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  set_source_files_properties(csrc/bindings.cpp PROPERTIES COMPILE_DEFINITIONS
    "FASTEXIT_CUDA_ARCHITECTURES=\"${architectures}\";FASTEXIT_CUDA_VERSION=\"${CMAKE_CUDA_COMPILER_VERSION}\"")
  # Keeps the static CUDA runtime apart from the one that torch loads.
  target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
endif()

install(TARGETS _native LIBRARY DESTINATION fastexit)
