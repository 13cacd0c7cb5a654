// The expected loss of each row, from one scan of its gates and losses.
#pragma once

#include "math/loss_scan.h"

namespace fastexit {

template <class Real, bool kLogits, bool kRenormalizes>
struct LossForwardScan : LossScan<Real, kLogits, kRenormalizes> {
  using Base = LossScan<Real, kLogits, kRenormalizes>;
  static constexpr bool kSums = true, kSeldomUsed = kRenormalizes;
  template <class V>
  using State = typename Base::template Row<V>;

  const Real* log_prior_totals;
  void* row_losses;
  double* partial_sums;  // Null when the rows are not summed.

  explicit LossForwardScan(const LossForward& args)
      : Base(args.gates, args.objective),
        log_prior_totals(static_cast<const Real*>(args.log_prior_totals)),
        row_losses(args.row_losses),
        partial_sums(args.partial_sums) {}

  template <class Lane>
  FASTEXIT_INLINE auto start(Lane& lane) const {
    return this->start_row(lane);
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void scan(Lane& lane, State<V>& state, Chunk chunk) const {
    Real rounds_run = Real(chunk.first);
    each_step<Lane>(chunk.count, [&](int i) FASTEXIT_INLINE_LAMBDA {
      this->template advance<false>(lane, state, chunk.first, i, ++rounds_run);
    });
  }

  template <class Lane, class V = typename Lane::Value>
  FASTEXIT_INLINE V read_log_prior_total(const Lane& lane) const {
    const Real* const totals = log_prior_totals;
    const int64_t* const budgets = this->gates.budgets;
    const int64_t limit = this->gates.max_rounds;
    if (!budgets) return V(totals[limit - 1]);
    return lane.gather(
        [=](int64_t row) { return totals[smaller(larger(budgets[row], int64_t{1}), limit) - 1]; });
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void finish(Lane& lane, const State<V>& state) const {
    V loss = state.prefix.loss;
    // The masses sum to 1, so rescaling the prior adds a constant.
    if (log_prior_totals) loss = loss + read_log_prior_total(lane) * this->prior_weight;
    const V counts = this->read_mask(lane);
    loss = select(counts > 0, loss, V(0));
    if (row_losses) return lane.write(row_losses, loss);
    lane.set(0, 0, loss);
    lane.set(1, 0, counts);
  }

  template <class Tile>
  FASTEXIT_INLINE void store(Tile&, Chunk) const {}
};

}  // namespace fastexit
