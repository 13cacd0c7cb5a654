#include "math/halt_backward.h"

#include "cpu/run_scan.h"

namespace fastexit::cpu {

template <>
Status run<kIsa>(const HaltBackward& args, int threads) {
  return with_scan(args, [&](const auto& op) { return run_scan(op, threads); });
}

}  // namespace fastexit::cpu
