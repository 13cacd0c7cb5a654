// An online softmax of two readouts: sums over a part of a row, which merge and give the signals.
//
// Measure each readout's logits from its own top, as v now and u before, and let q = e^v, p = e^u
// and d = v - u. Then KL = log(sum(q) / sum(p)) - sum(p * d) / sum(p), but for readouts that almost
// agree, the two terms cancel down to their rounding errors. So the second-order part,
// p * (e^d - 1 - d), is summed on its own, and the first-order parts cancel on paper.
#pragma once

#include "api/signals.h"
#include "math/storage.h"

namespace fastexit {

// Below this, a probability counts as 0. Subnormal products would slow a CPU down many times over.
template <class Real>
constexpr Real kLeastLogit = sizeof(Real) == 4 ? -64 : -600;
constexpr double kSeriesRadius = 0.25;

// e^x for float vectors that are at least kLeastLogit, in half of exp_nonpositive's
// instructions. The polynomial is the minimax one for 2^f on [-1/2, 1/2], good to 1e-7.
template <class V>
FASTEXIT_INLINE V quick_exp(const V& x) {
  const V rounded = multiply_add(x, kLog2E, kExponentRounder);
  const V f = multiply_add(x, kLog2E, kExponentRounder - rounded);
  V power = multiply_add(f, 0.00132647272f, 0.00967151281f);
  power = multiply_add(multiply_add(power, f, 0.0555073374f), f, 0.240222421f);
  power = multiply_add(multiply_add(power, f, 0.693146978f), f, 1.0f);
  return power * normal_power_of_two(rounded);
}

// e^x for x <= 0. Without `kGuarded`, a vector must be at least kLeastLogit or NaN.
template <bool kGuarded = true, class V>
FASTEXIT_INLINE V softmax_weight(const V& x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) return hardware_exp(x);
#endif
  const V least = kLeastLogit<RealOf<V>>;
  if constexpr (std::is_class_v<V> && std::is_same_v<RealOf<V>, float>) {
    return kGuarded ? select(x < least, V(0), quick_exp(larger(least, x))) : quick_exp(x);
  } else {
    return select(x < least, V(0), exp_nonpositive(larger(least, x)));
  }
}

// (e^x - 1 - x) / x^2, for x within kSeriesRadius of 0.
template <class V, int kPower = 2, int64_t kFactorial = 2>
FASTEXIT_INLINE V exp_curvature(const V& x) {
  const V coefficient = RealOf<V>(1.0 / kFactorial);
  if constexpr (kPower == (sizeof(RealOf<V>) == 4 ? 6 : 13)) {
    return coefficient;
  } else {
    return multiply_add(exp_curvature<V, kPower + 1, kFactorial*(kPower + 1)>(x), x, coefficient);
  }
}

template <class V>
FASTEXIT_INLINE auto is_near_zero(const V& x) {
  return magnitude(x) < RealOf<V>(kSeriesRadius);
}

// What logits are measured from. It is finite where they are all -inf, so that they sum to 0.
template <class V>
FASTEXIT_INLINE V origin_of(const V& top) {
  return larger(V(-LimitsOf<V>::kMax), top);
}

// `larger` and `smaller` for a `top` that is not NaN. A GPU then needs one instruction, not two.
template <class V>
FASTEXIT_INLINE V raised_to(const V& top, const V& x) {
#ifdef __CUDA_ARCH__
  return ::fmax(top, x);
#else
  return larger(x, top);
#endif
}

template <class V>
FASTEXIT_INLINE V capped_at(const V& top, const V& x) {
#ifdef __CUDA_ARCH__
  return ::fmin(top, x);
#else
  return smaller(x, top);
#endif
}

// The two largest values so far. A NaN leaves `first` alone, and its row has no use for `second`.
template <class V>
struct TopTwo {
  V first = -LimitsOf<V>::kInfinity, second = -LimitsOf<V>::kInfinity;

  FASTEXIT_INLINE void add(const V& x) {
    second = raised_to(second, capped_at(first, x));
    first = raised_to(first, x);
  }

  FASTEXIT_INLINE void merge(const TopTwo& other) {
    add(other.first);
    second = larger(other.second, second);
  }
};

struct Unchanged {
  template <class V>
  FASTEXIT_INLINE V operator()(const V& value) const {
    return value;
  }
};

template <class V>
struct SoftmaxSums {
  using Real = RealOf<V>;
  V mass = Real(0);           // q
  V moment = Real(0);         // q * v
  V previous_mass = Real(0);  // p
  V drift = Real(0);          // p * d. Not finite when a logit fell to -inf.
  V curvature = Real(0);      // p * (e^d - 1 - d)

  // `fold` turns each of the other's sums into a V.
  template <bool kCompare, class Other, class Fold = Unchanged>
  FASTEXIT_INLINE void add(const SoftmaxSums<Other>& other, Fold fold = {}) {
    mass = mass + fold(other.mass);
    moment = moment + fold(other.moment);
    if constexpr (kCompare) {
      previous_mass = previous_mass + fold(other.previous_mass);
      drift = drift + fold(other.drift);
      curvature = curvature + fold(other.curvature);
    }
  }

  // Makes the sums what they would be with `dv` added to every v and `du` to every u.
  template <bool kCompare>
  FASTEXIT_INLINE void shift(V dv, V du) {
    dv = larger(-Limits<Real>::kMax, dv);
    const V scale = softmax_weight(dv);
    mass *= scale;
    moment = moment * scale + mass * dv;
    if constexpr (kCompare) {
      du = larger(-Limits<Real>::kMax, du);
      const V previous_scale = softmax_weight(du), step = dv - du;
      const V bend = step * step * exp_curvature(step), old_drift = drift * previous_scale;
      previous_mass *= previous_scale;
      drift = old_drift + previous_mass * step;
      curvature = is_near_zero(step)
                      ? curvature * scale + old_drift * (step + bend) + previous_mass * bend
                      : mass - previous_mass - drift;
    }
  }

  FASTEXIT_INLINE V confidence() const { return select(mass > 0, 1 / mass, V(Limits<Real>::kNan)); }

  FASTEXIT_INLINE V margin(const TopTwo<V>& top) const {
    const V gap = top.first - top.second;
    const V near = gap - gap * gap * exp_curvature(-gap);
    return select(is_near_zero(gap), near, 1 - softmax_weight(-gap)) / mass;
  }

  FASTEXIT_INLINE V entropy() const { return log_nonnegative(mass) - moment / mass; }

  FASTEXIT_INLINE V kl() const {
    const V mean = drift / previous_mass, spread = curvature / previous_mass;
    const V log_ratio = log_nonnegative(mass / previous_mass);
    // The same logarithm, with an error that shrinks as it does.
    const V fine = log1p_small(mean + spread);
    const V result = select(is_near_zero(log_ratio) & (spread < 1),
                            spread - fine * fine * exp_curvature(fine), log_ratio - mean);
    const V defined = select(magnitude(drift) <= Limits<Real>::kMax, larger(V(0), result),
                             V(Limits<Real>::kInfinity));
    return select((mass > 0) & (previous_mass > 0), defined, V(Limits<Real>::kNan));
  }
};

// The sums with one more logit in them. Without `kCompare`, `u` is ignored. Without `kGuarded`, a
// scalar logit of -inf makes the moment or the drift NaN, a vector must be as `softmax_weight`
// says, and any other gives the same bits. The compiler drops additions to negative zeros.
template <bool kCompare, bool kGuarded = true, class V, class Real = RealOf<V>>
FASTEXIT_INLINE SoftmaxSums<V> with_logit(const V& v, const V& u,
                                          SoftmaxSums<V> sums = {-Real(0), -Real(0), -Real(0),
                                                                 -Real(0), -Real(0)}) {
  const V q = softmax_weight<kGuarded>(v);
  sums.mass = sums.mass + q;
  sums.moment = multiply_add(q, kGuarded ? raised_to(V(-Limits<Real>::kMax), v) : v, sums.moment);
  if constexpr (kCompare) {
    const V p = softmax_weight<kGuarded>(u), d = v - u;
    const V drift = kGuarded ? select(u > -Limits<Real>::kInfinity, p * d, V(0)) : p * d;
    sums.previous_mass = sums.previous_mass + p;
    sums.drift = sums.drift + drift;
    sums.curvature =
        select(is_near_zero(d), multiply_add(drift * d, exp_curvature(d), sums.curvature),
               sums.curvature + (q - p - drift));
  }
  return sums;
}

// All that is kept of a part of a row.
template <class Real, bool kCompare>
struct Readout {
  static constexpr int kNowhere = INT32_MAX;
  TopTwo<Real> top;
  Real previous_top = -Limits<Real>::kInfinity;
  SoftmaxSums<Real> sums;
  int answer = 0;
  int first_nan = kNowhere;

  // Measures the sums from tops that are at least the present ones. The caller then updates `top`.
  FASTEXIT_INLINE void raise(Real new_top, Real new_previous_top) {
    if (new_top == top.first && new_previous_top == previous_top) return;
    sums.template shift<kCompare>(origin_of(top.first) - origin_of(new_top),
                                  origin_of(previous_top) - origin_of(new_previous_top));
    previous_top = new_previous_top;
  }

  FASTEXIT_INLINE void merge(Readout other) {
    const Real new_top = larger(top.first, other.top.first);
    const Real new_previous_top = larger(previous_top, other.previous_top);
    raise(new_top, new_previous_top);
    other.raise(new_top, new_previous_top);
    sums.template add<kCompare>(other.sums);
    if (other.top.first > top.first || (other.top.first == top.first && other.answer < answer)) {
      answer = other.answer;
    }
    top.merge(other.top);
    first_nan = smaller(first_nan, other.first_nan);
  }

  template <class Out>
  FASTEXIT_INLINE void write(const ReadoutSignals& args, int64_t row) const {
    args.answer[row] = first_nan == kNowhere ? answer : first_nan;  // As argmax has it.
    static_cast<Out*>(args.confidence)[row] = sums.confidence();
    static_cast<Out*>(args.margin)[row] = sums.margin(top);
    static_cast<Out*>(args.entropy)[row] = sums.entropy();
    if constexpr (kCompare) static_cast<Out*>(args.kl)[row] = sums.kl();
  }
};

}  // namespace fastexit
