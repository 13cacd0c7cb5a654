// The operations that the recurrences are written in, for one float or double. cpu/vector.h and
// cpu/vector_math.h give the same names to SIMD vectors.
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "api/types.h"

namespace fastexit {

template <class Real>
struct Limits;

template <>
struct Limits<float> {
  static constexpr Dtype kDtype = Dtype::kFloat32;
  static constexpr float kEpsilon = FLT_EPSILON, kMin = FLT_MIN, kMax = FLT_MAX;
  static constexpr float kInfinity = __builtin_huge_valf(), kNan = __builtin_nanf("");
};

template <>
struct Limits<double> {
  static constexpr Dtype kDtype = Dtype::kFloat64;
  static constexpr double kEpsilon = DBL_EPSILON, kMin = DBL_MIN, kMax = DBL_MAX;
  static constexpr double kInfinity = __builtin_huge_val(), kNan = __builtin_nan("");
};

// The scalar type inside a value. cpu/vector.h specializes it.
template <class V>
struct ScalarOf {
  using type = V;
};
template <class V>
using RealOf = typename ScalarOf<V>::type;
template <class V>
using LimitsOf = Limits<RealOf<V>>;

template <class V>
FASTEXIT_INLINE V select(bool condition, V yes, V no) {
  return condition ? yes : no;
}

// Both give `b` when either is NaN, as x86's instructions do.
template <class V, class = std::enable_if_t<std::is_arithmetic_v<V>>>
FASTEXIT_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}
template <class V, class = std::enable_if_t<std::is_arithmetic_v<V>>>
FASTEXIT_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

FASTEXIT_INLINE bool all(bool condition) { return condition; }
FASTEXIT_INLINE bool any(bool condition) { return condition; }

FASTEXIT_INLINE float magnitude(float x) { return ::fabsf(x); }
FASTEXIT_INLINE double magnitude(double x) { return ::fabs(x); }

FASTEXIT_INLINE float multiply_add(float a, float b, float c) { return ::fmaf(a, b, c); }
FASTEXIT_INLINE double multiply_add(double a, double b, double c) { return ::fma(a, b, c); }

FASTEXIT_INLINE float exp_nonpositive(float x) { return ::expf(x); }
FASTEXIT_INLINE double exp_nonpositive(double x) { return ::exp(x); }

FASTEXIT_INLINE float log_nonnegative(float x) { return ::logf(x); }
FASTEXIT_INLINE double log_nonnegative(double x) { return ::log(x); }

constexpr float kLog2E = 1.44269504f;
// Adding this rounds a small number to an integer n, and leaves the exponent of 2^n in the low
// bits.
constexpr float kExponentRounder = (3 << 22) + 127;

// On a GPU, two instructions against the eight of expf. Its relative error grows to 1e-7 * |x|, and
// it gives 0 for a subnormal.
FASTEXIT_INLINE float hardware_exp(float x) {
#ifdef __CUDA_ARCH__
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * kLog2E));
  return power;
#else
  return ::exp2f(x * kLog2E);
#endif
}

// On a GPU, one instruction that may be a unit off in the last place. `x` is normal.
FASTEXIT_INLINE float hardware_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return estimate;
#else
  return 1 / x;
#endif
}

// a / b for b in [3/4, 2].
FASTEXIT_INLINE double divide_near_one(double a, double b) { return a / b; }
FASTEXIT_INLINE float divide_near_one(float a, float b) {
#ifdef __CUDA_ARCH__
  // In this range one Newton step replaces the division's range checks and slow path.
  const float estimate = hardware_reciprocal(b);
  return a * ::fmaf(::fmaf(-b, estimate, 1.0f), estimate, estimate);
#else
  return a / b;
#endif
}

// For floats, and vectors of them: log(1 + x) = 2 atanh(s), with s = x / (2 + x) within 1/3 of 0.
template <class V>
FASTEXIT_INLINE V log1p_by_atanh(const V& x) {
  const V twice = divide_near_one(x, multiply_add(x, 0.5f, 1.0f)), square = twice * twice;
  // A minimax fit, within 5e-9 of the result.
  constexpr float kFit[] = {0x1.555502p-4f, 0x1.99d208p-7f, 0x1.1ebd0ap-9f, 0x1.1ed7cep-11f};
  const V high = multiply_add(square, kFit[3], kFit[2]);
  // A CPU waits on the longest chain of instructions, and a GPU on their number.
  const V fit = std::is_class_v<V>
                    ? multiply_add(high, square * square, multiply_add(square, kFit[1], kFit[0]))
                    : multiply_add(multiply_add(high, square, kFit[1]), square, kFit[0]);
  return multiply_add(twice * square, fit, twice);
}

// log(1 + x) for x in [-1/2, 1].
FASTEXIT_INLINE float log1p_small(float x) { return log1p_by_atanh(x); }
FASTEXIT_INLINE double log1p_small(double x) { return ::log1p(x); }

}  // namespace fastexit
