// The three rules that turn gates into an exit. Each starts with its index at the row's last
// round, and only ever moves it earlier. NaN fails every comparison, so it leaves the index there.
#pragma once

#include "math/gate.h"

namespace fastexit {

// The first round whose cumulative mass is at least a threshold, decided on the surviving mass.
template <class V, bool kLogits>
struct ThresholdRule {
  using G = Gate<V, kLogits>;
  V limit;       // 1 - threshold.
  V gate_floor;  // Only a gate above this can end the row.
  V index;

  // At threshold 1 only a certain stop counts, so survival that underflows to 0 ends nothing.
  static FASTEXIT_INLINE ThresholdRule start(V limit, V last) {
    return {limit, select(limit == 0, V(G::kBelowAlways), V(G::kNever)), last};
  }

  FASTEXIT_INLINE auto fires(V gate, V survival, V round) const {
    return (survival <= G::with_tie_slack(limit, round)) & (gate > gate_floor);
  }

  FASTEXIT_INLINE void step(V gate, V survival, V round) {
    index = select(fires(gate, survival, round), smaller(round, index), index);
  }
};

// The first round whose cumulative mass exceeds a draw. Low draws are compared with the mass so far
// and high ones with the surviving mass. Each is precise at its own end, and moves only in a round
// that has mass.
template <class V>
struct SampleRule {
  V cdf_limit;
  V survival_limit;
  V index;

  static FASTEXIT_INLINE SampleRule start(V draw, V complement, V last) {
    const auto low = draw < RealOf<V>(0.5);
    return {select(low, draw, V(2)), select(low, V(0), complement), last};
  }

  FASTEXIT_INLINE auto fires(V cdf, V survival) const {
    return (cdf > cdf_limit) | (survival < survival_limit);
  }

  FASTEXIT_INLINE void step(V cdf, V survival, V round) {
    index = select(fires(cdf, survival), smaller(round, index), index);
  }
};

// Adaptive Computation Time: the first round at which the stop chances sum to 1 - eps.
template <class V, bool kLogits>
struct ActRule {
  using G = Gate<V, kLogits>;
  V remainder;  // 1 less the weights of the rounds before `index`.
  V index;

  static FASTEXIT_INLINE ActRule start(V last) { return {V(1), last}; }

  // Returns the round's weight.
  FASTEXIT_INLINE V step(V gate, V stop, V eps, V round) {
    const V left = remainder - stop;
    const auto fires = (left <= G::with_tie_slack(eps, round)) & (gate > G::kNever);
    index = select(fires, smaller(round, index), index);
    const auto goes_on = round < index;
    const V weight = select(goes_on, stop, select(round == index, remainder, V(0)));
    remainder = select(goes_on, left, remainder);
    return weight;
  }
};

// The mass that has exited after one more round: never above 1, and exactly 1 after a certain stop.
template <class V>
FASTEXIT_INLINE V advance_cdf(V cdf, V mass, V stay) {
  return smaller(V(1), cdf + select(stay == 0, mass + 1, mass));
}

}  // namespace fastexit
