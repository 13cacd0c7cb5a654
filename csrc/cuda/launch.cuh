// Launching a kernel, and reaching its shared memory.
#pragma once

#include <cuda_runtime.h>

#include "api/backends.h"
#include "api/types.h"

namespace fastexit::cuda {

constexpr int kWarpSize = 32;

// The most that a block gets on every card without opting in to more.
constexpr int kMaxSharedBytes = 48 * 1024;

// A block of either tile of the scans.
constexpr int kTileThreads = 128;

extern __shared__ uint4 shared_bytes[];

template <class T>
__device__ __forceinline__ T* shared_memory() {
  return reinterpret_cast<T*>(shared_bytes);
}

inline Error describe(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template <class... Params, class... Args>
Error launch(void (*kernel)(Params...), int64_t blocks, int threads, size_t shared, void* stream,
             const Args&... args) {
  if (blocks > INT32_MAX) return "the job needs more blocks than one launch can have";
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared;
  config.stream = static_cast<cudaStream_t>(stream);
  return describe(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace fastexit::cuda
