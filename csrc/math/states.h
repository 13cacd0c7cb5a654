// What each round's state is multiplied by, and the gradient of the weights.
//
// Interpolation, y = w * s + (1 - w) * y, is a mix in which round t has the coefficient
// w[t] * prod(1 - w[t + 1:]). So both rules read each state once, and skip the same way.
#pragma once

#include "api/states.h"
#include "math/storage.h"

namespace fastexit {

template <class Real>
FASTEXIT_INLINE Real& cell(const Matrix& matrix, int64_t row, int round) {
  return static_cast<Real*>(matrix.data)[row * matrix.row_stride + round * matrix.round_stride];
}

// Calls `visit(round, coefficient)` for each round of a row.
template <class Real, class Visit>
FASTEXIT_INLINE void each_coefficient(const Mix& mix, int64_t row, Visit visit) {
  Real kept = 1;
  for (int k = 0; k < mix.rounds; ++k) {
    const int round = mix.interpolate ? mix.rounds - 1 - k : k;
    const Real weight = cell<Real>(mix.weights, row, round);
    visit(round, weight * kept);
    if (mix.interpolate) kept *= 1 - weight;
  }
}

// What a state counts as under a coefficient of zero.
template <class V>
FASTEXIT_INLINE V finite_or_zero(const V& state) {
  return select(magnitude(state) <= LimitsOf<V>::kMax, state, V(0));
}

// A row of `grads` comes in as each state's dot product with the result's gradient, which is a
// mix's gradient already. It leaves as interpolation's, with no division by 1 - w.
template <class Real>
FASTEXIT_INLINE void chain_interpolation(const Mix& mix, int64_t row, const Matrix& grads) {
  Real so_far = 0;
  for (int round = 0; round < mix.rounds; ++round) {
    const Real weight = cell<Real>(mix.weights, row, round), dot = cell<Real>(grads, row, round);
    cell<Real>(grads, row, round) = dot - so_far;
    so_far = weight * dot + (1 - weight) * so_far;
  }
  Real kept = 1;
  for (int round = mix.rounds - 1; round >= 0; --round) {
    cell<Real>(grads, row, round) *= kept;
    kept *= 1 - cell<Real>(mix.weights, row, round);
  }
}

// -1 marks padding, which has no round.
FASTEXIT_INLINE int clamp_index(int64_t index, int rounds) {
  return static_cast<int>(larger<int64_t>(-1, smaller<int64_t>(index, rounds - 1)));
}

}  // namespace fastexit
