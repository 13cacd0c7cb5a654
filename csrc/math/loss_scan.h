// What both passes of the expected loss do in a round: find its mass, and what exiting there costs.
#pragma once

#include "api/loss.h"
#include "math/gate_scan.h"

namespace fastexit {

template <class Real, bool kLogits, bool kRenormalizes>
struct LossScan : GateScan<Real, kLogits> {
  using Base = GateScan<Real, kLogits>;
  static constexpr int kLossPlane = 1;
  // Form 1 is Ouro's objective: logits, an entropy term and no prior.
  static constexpr int kForms = kRenormalizes ? 0 : kLogits ? 2 : 1, kFixedPlanes = 4;
  static constexpr int kLightForm = kForms == 2;

  template <class V>
  struct Prefix {
    V reach, log_reach, loss;
  };

  template <class V>
  struct Row {
    Window<V> window;
    Normalizer<V, kLogits> norm;
    Prefix<V> prefix;
  };

  template <class V>
  struct Round {
    Chances<V> chances;
    V weight;  // The stop chance, shifted when renormalizing.
    V cost;
  };

  Matrix losses;
  Real round_cost, log_mass_weight, prior_weight;
  const Real* log_prior;
  const uint8_t* mask;
  bool needs_logs = log_mass_weight != 0;

  LossScan(const Gates& gates, const Objective& objective)
      : Base(gates),
        losses(objective.losses),
        round_cost(Real(objective.round_cost)),
        log_mass_weight(Real(objective.log_mass_weight)),
        prior_weight(Real(objective.prior_weight)),
        log_prior(static_cast<const Real*>(objective.log_prior)),
        mask(objective.mask) {
    this->add_plane(true);
  }

  int form() const { return needs_logs && !log_prior; }

  FASTEXIT_INLINE void fix(int rounds, int form) {
    this->fix_plain_window(rounds);
    if (form) needs_logs = true, log_prior = nullptr;
  }

  FASTEXIT_INLINE int sweeps() const { return kRenormalizes ? Base::kNormalizerSweeps : 0; }

  template <class Tile>
  FASTEXIT_INLINE void load(Tile& tile, Chunk chunk, int pass) const {
    if (pass < 0) tile.load(losses, kLossPlane, chunk);
    tile.load(this->gates.values, Base::kGatePlane, chunk);
  }

  template <class Lane, class V = typename Lane::Value>
  FASTEXIT_INLINE Row<V> start_row(Lane& lane) const {
    return {this->read_window(lane), this->template start_normalizer<V>(), {V(1), V(0), V(0)}};
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void sweep(int pass, Lane& lane, Row<V>& row, Chunk chunk) const {
    if constexpr (kRenormalizes) this->sweep_normalizer(pass, lane, row.window, row.norm, chunk);
  }

  // 1 for a row that counts, and 0 for a masked one.
  template <class Lane, class V = typename Lane::Value>
  FASTEXIT_INLINE V read_mask(const Lane& lane) const {
    const uint8_t* const bytes = mask;
    if (!bytes) return V(1);
    return smaller(V(1), lane.gather([=](int64_t row) { return Real(int{bytes[row]}); }));
  }

  // Takes the row through round `first + i`, which `rounds_run` counts too, to spare a conversion.
  // With kSlope, the cost is the derivative of the round's term by its mass, where otherwise it is
  // the term over the mass.
  template <bool kSlope, class Lane, class V>
  FASTEXIT_INLINE Round<V> advance(Lane& lane, Row<V>& row, int first, int i,
                                   Real rounds_run) const {
    using G = Gate<V, kLogits>;
    const int round = first + i;
    const V gate = this->read_gate(lane, first, i, row.window);
    Prefix<V>& prefix = row.prefix;
    Chances<V> chances{V(1), V(0)}, logs{V(0), V(0)};
    if (!this->ends_every_row(round)) {
      if (needs_logs) {
        G::chances_and_logs(gate, chances, logs);
      } else {
        chances = G::chances(gate);
      }
    }
    const V weight = kRenormalizes ? row.norm.weight(gate, chances) : chances.stop;
    const V mass = kRenormalizes ? prefix.reach * weight / row.norm.total : prefix.reach * weight;
    V log_mass = kRenormalizes && needs_logs ? row.norm.log_weight(logs.stop) : logs.stop;
    log_mass = kSlope ? prefix.log_reach + log_mass + 1 : prefix.log_reach + log_mass;

    const V loss = lane.get(kLossPlane, i), entropy_term = log_mass * log_mass_weight;
    const Real rounds_term = round_cost * rounds_run;
    // The compiler drops an addition of -0, and not one of 0.
    const Real prior_term = log_prior ? -prior_weight * log_prior[round] : -Real(0);
    const auto unused = mass == 0;
    V cost;
    if constexpr (kSlope && !kLogits) {
      // A probability of 0 or 1 can still move, so the finite terms of a massless round count.
      const auto usable = [&](const V& term) FASTEXIT_INLINE_LAMBDA {
        return select(unused & !(magnitude(term) <= Limits<Real>::kMax), V(0), term);
      };
      cost = usable(loss) + usable(entropy_term) + (usable(V(prior_term)) + rounds_term);
    } else {
      cost = select(unused, V(0), loss + entropy_term + (prior_term + rounds_term));
    }
    prefix.loss = prefix.loss + mass * cost;
    prefix.reach = prefix.reach * chances.stay;
    prefix.log_reach = prefix.log_reach + logs.stay;
    return {chances, weight, cost};
  }
};

// Calls `run` with the instance of Scan that serves `args`.
template <template <class, bool, bool> class Scan, class Args, class Run>
auto with_loss_scan(const Args& args, Run run) {
  return with_gate_kind(args.gates, [&](auto real, auto logits) {
    using Real = decltype(real);
    constexpr bool kLogits = decltype(logits)::value;
    return args.gates.tail == Tail::kRenormalize ? run(Scan<Real, kLogits, true>(args))
                                                 : run(Scan<Real, kLogits, false>(args));
  });
}

}  // namespace fastexit
