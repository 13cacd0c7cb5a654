#include "math/halt_forward.h"

#include "cuda/run_scan.cuh"

namespace fastexit::cuda {

template <>
Error run(const HaltForward& args, void* stream) {
  return with_scan(args, [&](const auto& op) { return run_scan(op, stream); });
}

}  // namespace fastexit::cuda
