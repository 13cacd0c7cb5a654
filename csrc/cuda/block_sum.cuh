// Sums over a block in a fixed order, so that every run gives the same bits.
#pragma once

#include "cuda/launch.cuh"

namespace fastexit::cuda {

// Every thread calls this, and thread 0 gets the sum. It takes one T a warp from the start of
// shared memory.
template <class T>
__device__ __forceinline__ T block_sum(T value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  }
  T* const warp_sums = shared_memory<T>();
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) value += warp_sums[warp];
  }
  return value;
}

}  // namespace fastexit::cuda
