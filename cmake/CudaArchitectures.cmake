# Sets CMAKE_CUDA_ARCHITECTURES: as CUDAARCHS asks, or for this machine's GPUs, or for all cards.
cmake_policy(VERSION 3.24)

# Empty unless nvcc knows every card. CMake's own `native` would fail the build on one it does not.
function(find_visible_architectures result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  execute_process(COMMAND "${FASTEXIT_NVCC}" --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  string(REPLACE "." "" cards "${cards}")
  string(REGEX MATCHALL "[0-9]+" cards "${cards}")
  list(REMOVE_DUPLICATES cards)
  set(unknown ${cards})
  list(REMOVE_ITEM unknown ${known})
  if(NOT failed AND NOT unknown)
    set(${result} ${cards} PARENT_SCOPE)
  endif()
endfunction()

find_visible_architectures(visible_architectures)
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
elseif(visible_architectures)
  set(CMAKE_CUDA_ARCHITECTURES ${visible_architectures})
elseif(nvcc_version VERSION_GREATER_EQUAL 12.8)
  # Code for 80 also runs on 86 and 89. The last entry carries PTX, for cards newer than the list.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100-real 120)
else()
  set(CMAKE_CUDA_ARCHITECTURES 70-real 80-real 90)
endif()
message(STATUS "fastexit: building for CUDAARCHS=${CMAKE_CUDA_ARCHITECTURES}")
