#include "math/loss_backward.h"

#include "cpu/run_scan.h"

namespace fastexit::cpu {

template <>
Status run<kIsa>(const LossBackward& args, int threads) {
  return with_loss_scan<LossBackwardScan>(args,
                                          [&](const auto& op) { return run_scan(op, threads); });
}

}  // namespace fastexit::cpu
