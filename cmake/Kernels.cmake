# The CPU kernels and the Python module, shared by the package and by the sanitized test build.
get_filename_component(FASTEXIT_CSRC "${CMAKE_CURRENT_LIST_DIR}/../csrc" ABSOLUTE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "fastexit's CPU kernels need GCC or Clang, not ${CMAKE_CXX_COMPILER_ID}.")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

file(GLOB FASTEXIT_CPU_SOURCES CONFIGURE_DEPENDS "${FASTEXIT_CSRC}/cpu/*.cpp")
list(REMOVE_ITEM FASTEXIT_CPU_SOURCES "${FASTEXIT_CSRC}/cpu/machine.cpp")
file(GLOB FASTEXIT_CUDA_SOURCES CONFIGURE_DEPENDS "${FASTEXIT_CSRC}/cuda/*.cu")

add_library(fastexit_common INTERFACE)
target_include_directories(fastexit_common INTERFACE "${FASTEXIT_CSRC}")
# Without implicit FMA contraction, every code path rounds a row alike.
target_compile_options(fastexit_common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wno-psabi>"
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
if(OpenMP_CXX_FOUND)
  target_link_libraries(fastexit_common INTERFACE OpenMP::OpenMP_CXX)
endif()

pybind11_add_module(_native NO_EXTRAS
  "${FASTEXIT_CSRC}/bindings.cpp" "${FASTEXIT_CSRC}/cpu/machine.cpp")
target_link_libraries(_native PRIVATE fastexit_common)
target_compile_definitions(_native PRIVATE
  FASTEXIT_VERSION="${SKBUILD_PROJECT_VERSION_FULL}"
  FASTEXIT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

function(add_instruction_set name)
  add_library(cpu_${name} OBJECT ${FASTEXIT_CPU_SOURCES})
  target_link_libraries(cpu_${name} PRIVATE fastexit_common)
  target_compile_definitions(cpu_${name} PRIVATE FASTEXIT_ISA=k${name})
  target_compile_options(cpu_${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE cpu_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # The -mno flags keep each variant its own when CXXFLAGS asks for more.
  add_instruction_set(Baseline -mno-avx)
  add_instruction_set(Avx2 -mavx2 -mfma -mf16c -mno-avx512f)
  if(FASTEXIT_WITHOUT_AVX512)  # For a test build, on a machine that could not run it.
    target_compile_definitions(_native PRIVATE FASTEXIT_WITHOUT_AVX512)
  else()
    add_instruction_set(Avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  endif()
  target_compile_definitions(_native PRIVATE FASTEXIT_X86_VARIANTS)
else()
  add_instruction_set(Baseline)
endif()
