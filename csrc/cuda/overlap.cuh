// Programmatic dependent launch. From Hopper on, a kernel may start while the one before it on the
// stream still runs. A decoding pass is a chain of kernels of a few microseconds each, so this hides
// their launches, and lets a matmul fetch its weights early.
//
// Until `wait_for_earlier_kernels`, a kernel may do nothing but prefetch. Afterwards it must not read
// through `__ldg`, which the compiler may move ahead of the wait.
#pragma once

#include <cstdlib>

#include "cuda/launch.cuh"

namespace fastexit::cuda {

inline int knob(const char* name, int usual) {  // KNOB
  const char* text = getenv(name);              // KNOB
  return text ? atoi(text) : usual;             // KNOB
}  // KNOB

__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_the_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Into the L2 cache, which stays coherent with what earlier kernels have yet to write. The address
// and the size are multiples of 16.
__device__ __forceinline__ void prefetch([[maybe_unused]] const void* address,
                                         [[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// As `launch`, for a kernel whose every thread calls `wait_for_earlier_kernels`.
template <class... Params, class... Args>
Error launch_overlapped(void (*kernel)(Params...), int64_t blocks, int threads, size_t shared,
                        void* stream, const Args&... args) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  return launch_with(kernels_can_overlap() && knob("K_PDL", 1) ? &overlap : nullptr, kernel, blocks, threads, shared, stream, args...);
}

}  // namespace fastexit::cuda
