// exp and log for SIMD vectors and bundles, to about two units in the last place, subnormals
// included. math/scalar.h gives each function's domain.
#pragma once

#include "cpu/bundle.h"

namespace fastexit::cpu {
namespace {

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
template <class Real>
constexpr Real kLn2High = Real(kIsSingle<Real> ? 0x1.62e4p-1 : 0x1.62e42feep-1);
template <class Real>
constexpr Real kLn2Low = Real(kIsSingle<Real> ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33);

constexpr double factorial(int n) { return n <= 1 ? 1 : n * factorial(n - 1); }

// The sum of x^(k - kFrom) / k! for k in [kFrom, kTo].
template <int kFrom, int kTo, class V>
FASTEXIT_INLINE V exp_series(const V& x) {
  constexpr auto kCoefficient = RealOf<V>(1 / factorial(kFrom));
  if constexpr (kFrom == kTo) {
    return kCoefficient;
  } else {
    return multiply_add(exp_series<kFrom + 1, kTo>(x), x, kCoefficient);
  }
}

// The sum of x^(k - kFrom) / (2k + 1) for k in [kFrom, kTo].
template <int kFrom, int kTo, class V>
FASTEXIT_INLINE V atanh_series(const V& x) {
  constexpr auto kCoefficient = RealOf<V>(1.0 / (2 * kFrom + 1));
  if constexpr (kFrom == kTo) {
    return kCoefficient;
  } else {
    return multiply_add(atanh_series<kFrom + 1, kTo>(x), x, kCoefficient);
  }
}

// e^x for x within ln(2) / 2 of 0.
template <class V, class Real = typename V::Real>
FASTEXIT_INLINE V exp_near_zero(const V& x) {
  if constexpr (kIsSingle<Real>) {
    // A minimax fit, within 4e-9. Its terms go in pairs, which halves the chain of instructions.
    const V square = x * x, low = multiply_add(x, 0x1.555492p-3f, 0x1.fffffcp-2f);
    const V high =
        multiply_add(square, 0x1.6a243cp-10f, multiply_add(x, 0x1.1239ep-7f, 0x1.5558f2p-5f));
    return multiply_add(multiply_add(high, square, low), square, x) + 1;
  } else {
    return exp_series<0, 13>(x);
  }
}

template <class V, class Real = typename V::Real>
FASTEXIT_INLINE V exp_nonpositive(const V& argument) {
  const V x = larger(V(kIsSingle<Real> ? -105 : -746), argument);  // Both give 0, as -inf must.
  const V exponent = multiply_add(x, Real(1.4426950408889634), kRounder<Real>) - kRounder<Real>;
  const V rest = multiply_add(exponent, -kLn2Low<Real>, multiply_add(exponent, -kLn2High<Real>, x));
  return times_power_of_two(exp_near_zero(rest), exponent);
}

template <class V, class Real = typename V::Real>
FASTEXIT_INLINE V log1p_small(const V& x) {
  if constexpr (kIsSingle<Real>) {
    return log1p_by_atanh(x);
  } else {
    const V twice = x / multiply_add(x, 0.5, 1), square = twice * twice;
    return multiply_add(twice * square * 0.25, atanh_series<1, 16>(square * 0.25), twice);
  }
}

template <class V, class Real = typename V::Real>
FASTEXIT_INLINE V log_nonnegative(const V& x) {
  const auto subnormal = x < Limits<Real>::kMin;
  V exponent;
  const V fraction = split_exponent(magnitude(select(subnormal, x * Real(0x1p64), x)), exponent);
  exponent = select(subnormal, exponent - 64, exponent);
  const V result = multiply_add(exponent, kLn2High<Real>,
                                multiply_add(exponent, kLn2Low<Real>, log1p_small(fraction - 1)));
  return select(x == 0, V(-Limits<Real>::kInfinity), select(x <= Limits<Real>::kMax, result, x));
}

template <class V, class = typename V::Real>
FASTEXIT_INLINE V divide_near_one(const V& a, const V& b) {
  return a / b;
}

}  // namespace
}  // namespace fastexit::cpu
