#include "math/loss_forward.h"

#include "cuda/run_scan.cuh"

namespace fastexit::cuda {
namespace {

static_assert(kRowsPerPartialSum <= kWarpSize, "choose_shape makes tiles of a warp's rows");
constexpr int kMaxSumThreads = 1024;

// A launch of its own, since atomic additions would round differently in each run.
template <class Real>
__global__ void __launch_bounds__(kMaxSumThreads)
    add_partial_sums(const double* partial_sums, int64_t tiles, Real* total, int64_t* count) {
  double sums[] = {0, 0};  // Of the losses, and of the rows that count.
#pragma unroll 8
  for (int64_t tile = threadIdx.x; tile < tiles; tile += blockDim.x) {
    const auto own = Packed<double, 2>::load(partial_sums + 2 * tile);
    sums[0] += own[0];
    sums[1] += own[1];
  }
  block_sums(sums, blockDim.x);
  if (threadIdx.x == 0) {
    *total = Real(sums[0]);
    *count = static_cast<int64_t>(sums[1]);
  }
}

template <class Scan>
Error run_and_sum(const Scan& op, const LossForward& args, void* stream) {
  using Real = typename Scan::Real;
  const Error error = run_scan(op, stream);
  if (error || !args.total) return error;
  const int64_t tiles = count_blocks(op);
  const int threads = tiles > kMaxSumThreads ? kMaxSumThreads : kTileThreads;
  return launch(add_partial_sums<Real>, 1, threads, 2 * sizeof(double) * threads / kWarpSize,
                stream, args.partial_sums, tiles, static_cast<Real*>(args.total), args.count);
}

}  // namespace

template <>
Error run(const LossForward& args, void* stream) {
  return with_loss_scan<LossForwardScan>(
      args, [&](const auto& op) { return run_and_sum(op, args, stream); });
}

}  // namespace fastexit::cuda
