// A row's cross-entropy and its weighted gradient, from the readout's online softmax.
#pragma once

#include "api/head.h"
#include "math/signals_readout.h"

namespace fastexit {

// A smaller gradient counts as 0. Under a nearly closed gate it would be subnormal, here or in the
// matrix products that follow, and slow a CPU down many times over.
template <class Real>
constexpr Real kLeastGradient = sizeof(Real) == 4 ? 0x1p-100 : 0x1p-900;

// The softmax's denominator over a part of a row.
template <class Real>
struct Normalizer {
  Real top = -Limits<Real>::kInfinity;
  Real mass = 0;  // The sum of e^(logit - top). NaN after a logit of NaN or +inf.

  // Measures the mass from `candidate` if that is the new top. It is not NaN.
  FASTEXIT_INLINE void raise(Real candidate) {
    if (candidate <= top) return;
    mass *= softmax_weight(origin_of(top) - candidate);
    top = candidate;
  }

  FASTEXIT_INLINE void merge(Normalizer other) {
    raise(other.top);
    other.raise(top);
    mass += other.mass;
  }
};

// One row of a call. It reads the target's logit at once, before the gradient can replace it.
template <class Stored>
struct HeadRow {
  using Real = RealFor<Stored>;
  Stored* logits;
  int64_t target;  // Negative if it is outside the vocabulary.
  Real target_logit;
  Real weight;
  Real origin = 0, mass = 0, scale = 0, least = 0;

  FASTEXIT_INLINE HeadRow(const CrossEntropy& args, int64_t row)
      : logits(static_cast<Stored*>(args.logits) + row * args.row_stride),
        target(args.targets[row] < args.vocabulary ? args.targets[row] : -1),
        target_logit(target < 0 ? Limits<Real>::kNan : widen(logits[target])),
        weight(args.weights ? static_cast<const Real*>(args.weights)[row] : 0) {}

  template <class Sum>
  FASTEXIT_INLINE void normalize(const Normalizer<Sum>& whole) {
    origin = origin_of(Real(whole.top));
    mass = target >= 0 && whole.mass > 0 ? Real(whole.mass) : Limits<Real>::kNan;
    scale = weight / mass;
    least = kLeastGradient<Real> / magnitude(scale);
  }

  FASTEXIT_INLINE Real loss() const { return log_nonnegative(mass) - (target_logit - origin); }

  // Such a row's gradient is 0 whatever it holds, so the functions below do not apply.
  FASTEXIT_INLINE bool is_unused() const { return weight == 0; }

  // At any position but the target.
  template <class V>
  FASTEXIT_INLINE V gradient(const V& logit) const {
    const V q = softmax_weight(logit - origin);
    return select(q < least, V(0), q) * scale;
  }

  // After the rest. The 1 is taken off before rounding, or a confident row would lose its gradient.
  FASTEXIT_INLINE void write_target_gradient() const {
    if (target < 0) return;
    logits[target] = narrow<Stored>((softmax_weight(target_logit - origin) - mass) * scale);
  }
};

}  // namespace fastexit
