#include "cuda/launch.cuh"

namespace fastexit::cuda {

static __global__ void probe_kernel() {}

Error set_device(int device) { return describe(cudaSetDevice(device)); }

Error probe_device() {
  cudaFuncAttributes attributes;
  return describe(cudaFuncGetAttributes(&attributes, probe_kernel));
}

}  // namespace fastexit::cuda
