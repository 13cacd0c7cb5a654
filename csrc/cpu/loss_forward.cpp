#include "math/loss_forward.h"

#include "cpu/run_scan.h"

namespace fastexit::cpu {
namespace {

// Each tile's sums are added in order, so the total does not depend on the number of threads.
template <class Scan>
Status run_and_sum(Scan op, const LossForward& args, int threads) {
  using Real = typename Scan::Real;
  for (int round = 0; op.log_prior && round < op.rounds(); ++round) {
    if (!(op.log_prior[round] <= 0)) return Status::kBadValue;
  }
  const int64_t tiles =
      args.total ? ceil_div<int64_t>(op.gates.rows, choose_shape<Scan>(op.gates).rows) : 0;
  const Scratch scratch(2 * sizeof(double) * (tiles + 1));
  if (!scratch.data) return Status::kOutOfMemory;
  op.partial_sums = args.total ? static_cast<double*>(scratch.data) : nullptr;
  const Status status = run_scan(op, threads);
  if (!args.total || status != Status::kOk) return status;

  double total = 0, count = 0;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    total += op.partial_sums[2 * tile];
    count += op.partial_sums[2 * tile + 1];
  }
  *static_cast<Real*>(args.total) = Real(total);
  *args.count = static_cast<int64_t>(count);
  return status;
}

}  // namespace

template <>
Status run<kIsa>(const LossForward& args, int threads) {
  return with_loss_scan<LossForwardScan>(
      args, [&](const auto& op) { return run_and_sum(op, args, threads); });
}

}  // namespace fastexit::cpu
