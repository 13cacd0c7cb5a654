# fastexit._native under sanitizers, with the CUDA kernels compiled for the host through shim/.
cmake_minimum_required(VERSION 3.24)
project(fastexit_emulation LANGUAGES CXX)

# The package's own build shows that this code compiles. Here it is only worth building to run it.
include(CheckCXXSourceRuns)
check_cxx_source_runs(
  [[int main() { return __builtin_cpu_supports("avx512f") != 0; }]] FASTEXIT_WITHOUT_AVX512)

# Alignment catches a wide access that a GPU would refuse, and bounds an overrun local array.
add_compile_options(-O1 -g1 -fsanitize=address,alignment,bounds -fno-sanitize-recover=all
  -fno-sanitize-address-use-after-scope -Wno-unknown-pragmas -fno-strict-aliasing
  "$<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>")
# Forced inlining would make every scan one huge function, which takes minutes to instrument.
add_compile_definitions(always_inline=)
add_link_options(-fsanitize=address,alignment,bounds)
include(../../cmake/Kernels.cmake)

set_source_files_properties(${FASTEXIT_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
target_sources(_native PRIVATE ${FASTEXIT_CUDA_SOURCES} shim/grid.cpp)
target_include_directories(_native PRIVATE shim)
target_compile_definitions(_native PRIVATE
  FASTEXIT_CUDA_ARCHITECTURES="host" FASTEXIT_CUDA_VERSION="emulated")
