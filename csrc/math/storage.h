// The four element types in memory, and their conversion to and from the type of the arithmetic.
#pragma once

#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "math/scalar.h"

namespace fastexit {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class Stored>
using RealFor = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

template <class To, class From>
FASTEXIT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Unlike x < 0, this holds for -0.
FASTEXIT_INLINE bool is_signed(float x) { return bit_cast<int32_t>(x) < 0; }
FASTEXIT_INLINE bool is_signed(double x) { return bit_cast<int64_t>(x) < 0; }

FASTEXIT_INLINE float widen(float x) { return x; }
FASTEXIT_INLINE double widen(double x) { return x; }
FASTEXIT_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

FASTEXIT_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t sign = (x.bits & 0x8000u) << 16, rest = x.bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int32_t>(rest) * 0x1p-24f);
  const uint32_t normal = (rest << 13) + ((rest >= 0x7c00u ? 255u - 31u : 127u - 15u) << 23);
  return bit_cast<float>(sign | (rest < 0x400u ? subnormal : normal));
#endif
}

// Rounds to nearest, ties to even.
template <class Stored>
FASTEXIT_INLINE Stored narrow(RealFor<Stored> x) {
  return x;
}

template <>
FASTEXIT_INLINE BFloat16 narrow<BFloat16>(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {static_cast<uint16_t>(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
FASTEXIT_INLINE Float16 narrow<Float16>(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000u;
  const float size = magnitude(x);
  const uint32_t bits = bit_cast<uint32_t>(size);
  // Floats next to 1/2 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (bits - ((127u - 15u) << 23) + 0xfffu + (bits >> 13 & 1)) >> 13;
  const uint32_t finite = size < 0x1p-14f ? subnormal : normal;
  return {static_cast<uint16_t>(sign | (x != x ? 0x7e00u : size >= 65520.0f ? 0x7c00u : finite))};
#endif
}

// Calls `visit(Stored{})`. Double arithmetic reads float64 only; float arithmetic reads the rest.
template <class Real, class Visit>
FASTEXIT_INLINE void with_storage(Dtype dtype, Visit visit) {
  if constexpr (std::is_same_v<Real, double>) {
    visit(double{});
  } else if (dtype == Dtype::kFloat32) {
    visit(float{});
  } else if (dtype == Dtype::kBFloat16) {
    visit(BFloat16{});
  } else {
    visit(Float16{});
  }
}

// Returns `visit(Stored{})`, for any of the four types.
template <class Visit>
auto with_any_storage(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kFloat64) return visit(double{});
  if (dtype == Dtype::kFloat32) return visit(float{});
  return dtype == Dtype::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

}  // namespace fastexit
