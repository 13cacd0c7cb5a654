#include "cuda/launch.cuh"

namespace fastexit::cuda {

static __global__ void probe_kernel() {}

static thread_local int current_device;

Error set_device(int device) { return describe(cudaSetDevice(current_device = device)); }

bool kernels_can_overlap() {
  static thread_local int asked_device = -1;
  static thread_local bool answer;
  if (asked_device != current_device) {
    // Code that was compiled for an older card does not wait, even when it runs on a newer one.
    cudaFuncAttributes attributes;
    answer = cudaFuncGetAttributes(&attributes, probe_kernel) == cudaSuccess &&
             attributes.ptxVersion >= 90;
    asked_device = current_device;
  }
  return answer;
}

Error probe_device() {
  cudaFuncAttributes attributes;
  return describe(cudaFuncGetAttributes(&attributes, probe_kernel));
}

}  // namespace fastexit::cuda
