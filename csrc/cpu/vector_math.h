// exp and log for SIMD vectors, to about two units in the last place, subnormals included.
// math/scalar.h gives each function's domain.
#pragma once

#include "cpu/vector.h"

namespace fastexit::cpu {
namespace {

template <class Real>
struct Format {
  static constexpr bool kSingle = sizeof(Real) == 4;
  static constexpr int kFractionBits = kSingle ? 23 : 52;
  static constexpr int kBias = kSingle ? 127 : 1023;
  // Adding this rounds a small number to an integer, and leaves that integer in the low bits.
  static constexpr Real kRounder = Real(3 * (int64_t{1} << (kFractionBits - 1)));
  // ln 2 in two parts. The first is short enough that its product with an exponent is exact.
  static constexpr Real kLn2High = Real(kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1);
  static constexpr Real kLn2Low = Real(kSingle ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33);
};

constexpr double factorial(int n) { return n <= 1 ? 1 : n * factorial(n - 1); }

// The sum of x^(k - kFrom) / k! for k in [kFrom, kTo].
template <int kFrom, int kTo, class Real>
FASTEXIT_INLINE Vector<Real> exp_series(Vector<Real> x) {
  constexpr Real kCoefficient = Real(1 / factorial(kFrom));
  if constexpr (kFrom == kTo)
    return kCoefficient;
  else
    return multiply_add(exp_series<kFrom + 1, kTo>(x), x, kCoefficient);
}

// The sum of x^(k - kFrom) / (2k + 1) for k in [kFrom, kTo].
template <int kFrom, int kTo, class Real>
FASTEXIT_INLINE Vector<Real> atanh_series(Vector<Real> x) {
  constexpr Real kCoefficient = Real(1.0 / (2 * kFrom + 1));
  if constexpr (kFrom == kTo)
    return kCoefficient;
  else
    return multiply_add(atanh_series<kFrom + 1, kTo>(x), x, kCoefficient);
}

template <class Real>
FASTEXIT_INLINE Vector<Real> exp_nonpositive(Vector<Real> x) {
  using F = Format<Real>;
  using V = Vector<Real>;
  x = larger(V(F::kSingle ? -105 : -746), x);  // Both round to 0, as -inf must.
  const V rounded = multiply_add(x, Real(1.4426950408889634), F::kRounder);
  const V exponent = rounded - F::kRounder;
  const V rest = multiply_add(exponent, -F::kLn2Low, multiply_add(exponent, -F::kLn2High, x));
  const V fraction = exp_series<0, F::kSingle ? 7 : 13>(rest);
#ifdef __AVX512F__
  FASTEXIT_RETURN_X86(scalef, fraction.raw, exponent.raw);
#else
  // 2^exponent may be subnormal, so scale by a larger power and then come down.
  const auto power = (Integers<Real>(rounded.raw) + (F::kBias + 64)) << F::kFractionBits;
  return fraction * V(typename V::Raw(power)) * Real(0x1p-64);
#endif
}

template <class Real>
FASTEXIT_INLINE Vector<Real> log1p_small(Vector<Real> x) {
  // log(1 + x) = 2 atanh(s), with s = x / (2 + x) within 1/3 of 0.
  const Vector<Real> twice = x / multiply_add(x, Real(0.5), 1), square = twice * twice * Real(0.25);
  return multiply_add(twice * square, atanh_series<1, Format<Real>::kSingle ? 7 : 16>(square),
                      twice);
}

template <class Real>
FASTEXIT_INLINE Vector<Real> log_nonnegative(Vector<Real> x) {
  using F = Format<Real>;
  using V = Vector<Real>;
  using Raw = typename V::Raw;
  using Integer = IntegerOf<Real>;
  const auto subnormal = x < Limits<Real>::kMin;
  const auto bits = Integers<Real>(magnitude(select(subnormal, x * Real(0x1p64), x)).raw);
  // x = fraction * 2^exponent, with the fraction in [0.75, 1.5).
  const auto power = (bits - bit_cast<Integer>(Real(0.75))) >> F::kFractionBits;
  const V fraction = Raw(bits - power * (Integer{1} << F::kFractionBits));
  const V exponent = V(Raw(power + bit_cast<Integer>(F::kRounder))) -
                     select(subnormal, V(F::kRounder + 64), V(F::kRounder));
  const V result = multiply_add(exponent, F::kLn2High,
                                multiply_add(exponent, F::kLn2Low, log1p_small(fraction - 1)));
  return select(x == 0, V(-Limits<Real>::kInfinity), select(x <= Limits<Real>::kMax, result, x));
}

template <class Real>
FASTEXIT_INLINE Vector<Real> divide_near_one(Vector<Real> a, Vector<Real> b) {
  return a / b;
}

}  // namespace
}  // namespace fastexit::cpu
