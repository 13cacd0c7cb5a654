// Sums over a block in a fixed order, so that every run gives the same bits.
#pragma once

#include "cuda/launch.cuh"

namespace fastexit::cuda {

// Every thread calls this, and thread 0 gets the sum of each value. It takes kCount of T a warp
// from the start of shared memory.
template <class T, int kCount>
__device__ __forceinline__ void block_sums(T (&values)[kCount], unsigned threads) {
#pragma unroll
  for (T& value : values) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(0xffffffffu, value, distance);
    }
  }
  T* const warp_sums = shared_memory<T>();
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) warp_sums[threadIdx.x / kWarpSize * kCount + k] = values[k];
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < threads / kWarpSize; ++warp) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) values[k] += warp_sums[warp * kCount + k];
  }
}

}  // namespace fastexit::cuda
