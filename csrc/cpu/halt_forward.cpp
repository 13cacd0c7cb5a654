#include "math/halt_forward.h"

#include "cpu/run_scan.h"

namespace fastexit::cpu {

template <>
Status run<kIsa>(const HaltForward& args, int threads) {
  return with_scan(args, [&](const auto& op) { return run_scan(op, threads); });
}

}  // namespace fastexit::cpu
