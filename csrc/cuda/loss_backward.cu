#include "math/loss_backward.h"

#include "cuda/run_scan.cuh"

namespace fastexit::cuda {

template <>
Error run(const LossBackward& args, void* stream) {
  return with_loss_scan<LossBackwardScan>(args,
                                          [&](const auto& op) { return run_scan(op, stream); });
}

}  // namespace fastexit::cuda
