// Stands in for CUDA's header, so that the real kernels compile as C++ and run on the host.
// Each thread of a block is a fiber. It runs until it meets a barrier or a warp operation.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulation {

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// Waits for the block, and returns how many of its threads voted true.
int block_barrier(bool vote);

// Waits for the whole warp, and returns the 32 values that its lanes gave.
const uint64_t* warp_exchange(unsigned mask, uint64_t value);

template <class T>
T value_of_lane(unsigned mask, T value, unsigned lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, warp_exchange(mask, bits) + lane, sizeof value);
  return value;
}

}  // namespace emulation

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  static_assert((sizeof(Params) + ... + 0) <= 4096, "older drivers take 4 KiB of parameters");
  return emulation::run_grid(*config, [&] { kernel(args...); });
}

inline void __syncthreads() { emulation::block_barrier(true); }
inline int __syncthreads_count(bool vote) { return emulation::block_barrier(vote); }
inline bool __syncthreads_and(bool vote) { return emulation::block_barrier(!vote) == 0; }
inline bool __syncthreads_or(bool vote) { return emulation::block_barrier(vote) != 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emulation::value_of_lane(mask, value, lane % 32);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return emulation::value_of_lane(mask, value, (threadIdx.x ^ bits) % 32);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
  const unsigned lane = threadIdx.x % 32;
  return emulation::value_of_lane(mask, value, lane < delta ? lane : lane - delta);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint64_t* votes = emulation::warp_exchange(mask, vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= static_cast<unsigned>(votes[lane]) << lane;
  return bits;
}

// One fiber runs at a time, so memory is always in order.
inline void __threadfence() {}

template <class T>
T atomicAdd(T* address, T value) {
  const T before = *address;
  *address += value;
  return before;
}

template <class T>
T __ldg(const T* from) {
  return *from;
}

template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
