#include "math/gate_round.h"

#include "cuda/launch.cuh"

namespace fastexit::cuda {
namespace {

constexpr int kRoundThreads = 128;

template <class Real>
struct OneRow {
  using Value = Real;
  int64_t row;

  template <class Read>
  FASTEXIT_INLINE Real gather(Read read) const {
    return read(row);
  }

  template <class Write>
  FASTEXIT_INLINE void scatter(Real value, Write write) const {
    write(row, value);
  }

  FASTEXIT_INLINE Real screen(Real gate, bool bad) const { return bad ? Limits<Real>::kNan : gate; }
};

template <class Step>
__global__ void __launch_bounds__(kRoundThreads) gate_round_kernel(const Step step) {
  OneRow<typename Step::Real> rows{int64_t{blockIdx.x} * kRoundThreads + threadIdx.x};
  if (rows.row < step.args.rows) step(rows);
}

}  // namespace

template <>
Error run(const GateRound& args, void* stream) {
  return with_step(args, [&](auto step) {
    return launch(gate_round_kernel<decltype(step)>, ceil_div<int64_t>(args.rows, kRoundThreads),
                  kRoundThreads, 0, stream, step);
  });
}

}  // namespace fastexit::cuda
