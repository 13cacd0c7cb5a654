// The gradients of the expected loss, recomputed from the gates and losses.
#pragma once

#include "math/loss_scan.h"

namespace fastexit {

// `replay` leaves each round's stop chance in place of its gate and its cost in place of its loss,
// so that the reverse scan needs no exp or log. That scan puts the two gradients there.
template <class Real, bool kLogits, bool kRenormalizes>
struct LossBackwardScan : LossScan<Real, kLogits, kRenormalizes> {
  using Base = LossScan<Real, kLogits, kRenormalizes>;
  static constexpr bool kReverse = true, kSeldomUsed = kRenormalizes;
  static constexpr int kStopPlane = Base::kGatePlane, kCostPlane = Base::kLossPlane;
  static constexpr int kStayPlane = 2, kReachPlane = 3;
  static constexpr int kWeightPlane = kRenormalizes ? 4 : kStopPlane;

  template <class V>
  struct State : Base::template Row<V> {
    V grad_reach;  // Of the round after the one being scanned.
    V mean_cost;
  };

  Column grad_row_losses;
  Matrix grad_gates, grad_losses;

  explicit LossBackwardScan(const LossBackward& args)
      : Base(args.gates, args.objective),
        grad_row_losses(args.grad_row_losses),
        grad_gates(args.grad_gates),
        grad_losses(args.grad_losses) {
    this->planes = larger(kReachPlane, kWeightPlane) + 1;
  }

  template <class Lane, class V = typename Lane::Value>
  FASTEXIT_INLINE State<V> start(Lane& lane) const {
    return {this->start_row(lane), V(0), V(0)};
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void replay(Lane& lane, State<V>& state, Chunk chunk) const {
    Real rounds_run = Real(chunk.first);
    each_step<Lane>(chunk.count, [&](int i) FASTEXIT_INLINE_LAMBDA {
      lane.set(kReachPlane, i, state.prefix.reach);
      const auto round = this->template advance<true>(lane, state, chunk.first, i, ++rounds_run);
      lane.set(kStopPlane, i, round.chances.stop);
      lane.set(kStayPlane, i, round.chances.stay);
      lane.set(kCostPlane, i, round.cost);
      if constexpr (kRenormalizes) lane.set(kWeightPlane, i, round.weight);
    });
    // A row that was forced for want of mass is not divided by its total.
    if (kRenormalizes && chunk.first + chunk.count == this->rounds()) {
      state.mean_cost = select(state.window.forced < 0, state.prefix.loss, V(0));
    }
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void scan(Lane& lane, State<V>& state, Chunk chunk) const {
    const V grad = Base::read_or_zero(lane, grad_row_losses);
    const auto counts = this->read_mask(lane) > 0;
    each_step<Lane>(chunk.count, [&](int step) FASTEXIT_INLINE_LAMBDA {
      const int i = chunk.count - 1 - step;
      lane.prefetch();
      const V round = Real(chunk.first + i);
      const Chances<V> chances{lane.get(kStopPlane, i), lane.get(kStayPlane, i)};
      const V reach = lane.get(kReachPlane, i), weight = lane.get(kWeightPlane, i);
      V cost = lane.get(kCostPlane, i), mass = reach * weight;
      if constexpr (kRenormalizes) {
        cost = (cost - state.mean_cost) / state.norm.total;
        mass = mass / state.norm.total;
      }
      const V grad_gate = reverse_round<kLogits>(reach, chances, weight, cost, state.grad_reach);
      lane.set(kStopPlane, i,
               select(state.window.uses_gate(round) & counts, grad * grad_gate, V(0)));
      lane.set(kCostPlane, i, select(state.window.contains(round) & counts, grad * mass, V(0)));
    });
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void finish(Lane&, const State<V>&) const {}

  template <class Tile>
  FASTEXIT_INLINE void store(Tile& tile, Chunk chunk) const {
    if (grad_gates.data) tile.store(grad_gates, kStopPlane, chunk);
    if (grad_losses.data) tile.store(grad_losses, kCostPlane, chunk);
  }
};

}  // namespace fastexit
