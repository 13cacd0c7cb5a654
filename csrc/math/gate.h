// One gate: its chances of stopping and staying, and the rounds in which it counts.
//
// V holds one row's value on CUDA and several rows' values on a CPU, so nothing here branches on
// one. Round numbers are held in V too; they are exact there.
#pragma once

#include "math/scalar.h"

namespace fastexit {

// Each is accurate relative to its own size, however near to 1 the other is.
template <class V>
struct Chances {
  V stop;
  V stay;
};

template <class V, bool kLogits>
struct Gate {
  using Real = RealOf<V>;
  static constexpr Real kNever = kLogits ? -Limits<Real>::kInfinity : 0;
  static constexpr Real kAlways = kLogits ? Limits<Real>::kInfinity : 1;
  static constexpr Real kBelowAlways =
      kLogits ? Limits<Real>::kMax : 1 - Limits<Real>::kEpsilon / 2;

  // How far rounding may have moved a sum or product of typed probabilities by the end of `round`.
  static FASTEXIT_INLINE V with_tie_slack(V limit, V round) {
    return kLogits ? limit : limit + (round + 1) * Limits<Real>::kEpsilon;
  }

  static FASTEXIT_INLINE auto is_out_of_range(V gate) { return (gate < kNever) | (gate > kAlways); }

  static FASTEXIT_INLINE Chances<V> chances(V gate) { return chances(gate, odds(gate)); }
  static FASTEXIT_INLINE Chances<V> log_chances(V gate) { return log_chances(gate, odds(gate)); }

  static FASTEXIT_INLINE void chances_and_logs(V gate, Chances<V>& plain, Chances<V>& logs) {
    const V shared = odds(gate);
    plain = chances(gate, shared);
    logs = log_chances(gate, shared);
  }

 private:
  // Of a logit's less likely outcome.
  static FASTEXIT_INLINE V odds(V gate) {
    return kLogits ? exp_nonpositive(-magnitude(gate)) : gate;
  }

  static FASTEXIT_INLINE Chances<V> chances(V gate, V odds) {
    if constexpr (kLogits) {
      const V unlikely = divide_near_one(odds, 1 + odds), likely = 1 - unlikely;
      const auto negative = gate < 0;
      return {select(negative, unlikely, likely), select(negative, likely, unlikely)};
    } else {
      return {gate, 1 - gate};
    }
  }

  static FASTEXIT_INLINE Chances<V> log_chances(V gate, V odds) {
    if constexpr (kLogits) {
      const V log_sum = log1p_small(odds);
      return {smaller(V(0), gate) - log_sum, smaller(V(0), -gate) - log_sum};
    } else {
      return {log_nonnegative(gate),
              select(gate < Real(0.5), log1p_small(-gate), log_nonnegative(1 - gate))};
    }
  }
};

// The rounds at which a row may exit.
template <class V>
struct Window {
  V first;
  V last;
  V forced;  // The round that stops whatever its gate says: `last`, or -1 for none.
  // The gates already have the window's effect, so every round counts. Only a GPU's tile sets this.
  bool is_applied = false;

  FASTEXIT_INLINE auto contains(V round) const {
    return unless_applied((round >= first) & (round <= last));
  }

  FASTEXIT_INLINE auto reaches(V round) const { return unless_applied(round <= last); }

  FASTEXIT_INLINE auto uses_gate(V round) const {
    return unless_applied(contains(round) & (round != forced));
  }

  // Replaces an ignored gate, which may be NaN, by one that has the same effect as ignoring it.
  template <bool kLogits>
  FASTEXIT_INLINE V apply(V gate, V round) const {
    using G = Gate<V, kLogits>;
    return select(unless_applied(round != forced), select(contains(round), gate, V(G::kNever)),
                  V(G::kAlways));
  }

 private:
  template <class Test>
  FASTEXIT_INLINE auto unless_applied(const Test& test) const {
    if constexpr (std::is_class_v<V>) {
      return test;
    } else {
      return is_applied || test;
    }
  }
};

// One round of the backward pass through reach' = reach * stay and mass = reach * weight, where
// `weight` is the stop chance times a constant. `grad_reach` comes in as the gradient of reach' and
// leaves as that of reach. Returns the gradient of the gate. Nothing is divided, so it holds at
// chances of 0 and 1.
template <bool kLogits, class V>
FASTEXIT_INLINE V reverse_round(V reach, Chances<V> chances, V weight, V grad_mass, V& grad_reach) {
  const V later = grad_reach;
  grad_reach = grad_mass * weight + later * chances.stay;
  if constexpr (kLogits) {
    return reach * chances.stay * (grad_mass * weight - later * chances.stop);
  } else {
    return reach * (grad_mass - later);
  }
}

}  // namespace fastexit
