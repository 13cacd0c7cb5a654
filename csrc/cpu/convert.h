// Loads and stores of each element type, as vectors of the type of the arithmetic.
#pragma once

#include "cpu/vector.h"

namespace fastexit::cpu {
namespace {

using FloatBits = Pack<uint32_t, kLanes<float>>;
using HalfBits = Pack<uint16_t, kLanes<float>>;

template <class Stored, class V = Vector<RealFor<Stored>>>
FASTEXIT_INLINE V load_vector(const Stored* from) {
  if constexpr (std::is_floating_point_v<Stored>) {
    return V::load(from);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
#if defined(__AVX512F__)
    const auto bits = FloatBits(_mm512_cvtepu16_epi32(load_unaligned<__m256i>(from)));
#elif defined(__AVX2__)
    const auto bits = FloatBits(_mm256_cvtepu16_epi32(load_unaligned<__m128i>(from)));
#else
    const auto bits = __builtin_convertvector(load_unaligned<HalfBits>(from), FloatBits);
#endif
    return typename V::Raw(bits << 16);
  } else {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load_unaligned<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load_unaligned<__m128i>(from));
#else
    return typename V::Raw{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
#endif
  }
}

// The nearest bfloat16 in the high half of each lane. The low half means nothing.
FASTEXIT_INLINE FloatBits rounded_to_bfloat16(Vector<float> value) {
  // Rounding could carry a NaN's payload into its sign, so all NaNs become the plain one first.
  const auto bits = FloatBits(select(value == value, value, Limits<float>::kNan).raw);
  return bits + 0x7fff + (bits >> 16 & 1);
}

template <class Stored>
FASTEXIT_INLINE void store_vector(Stored* to, Vector<RealFor<Stored>> value) {
  if constexpr (std::is_floating_point_v<Stored>) {
    value.store(to);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    store_unaligned(to, __builtin_convertvector(rounded_to_bfloat16(value) >> 16, HalfBits));
  } else {
#if defined(__AVX512F__)
    store_unaligned(to, _mm512_cvtps_ph(value.raw, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    store_unaligned(to, _mm256_cvtps_ph(value.raw, _MM_FROUND_TO_NEAREST_INT));
#else
    for (int i = 0; i < kLanes<float>; ++i) to[i] = narrow<Float16>(value.raw[i]);
#endif
  }
}

template <class Stored, class Real>
FASTEXIT_INLINE void widen_run(const Stored* from, int64_t stride, Real* to, int count) {
  constexpr int kStep = kLanes<Real>;
  if (stride == 1 && count >= kStep) {
    for (int i = 0; i < count - kStep; i += kStep) load_vector(from + i).store(to + i);
    load_vector(from + count - kStep).store(to + count - kStep);
  } else {
    for (int i = 0; i < count; ++i) to[i] = widen(from[i * stride]);
  }
}

template <class Real, class Stored>
FASTEXIT_INLINE void narrow_run(const Real* from, Stored* to, int64_t stride, int count) {
  constexpr int kStep = kLanes<Real>;
  if (stride == 1 && count >= kStep) {
    for (int i = 0; i < count - kStep; i += kStep) store_vector(to + i, load_vector(from + i));
    store_vector(to + count - kStep, load_vector(from + count - kStep));
  } else {
    for (int i = 0; i < count; ++i) to[i * stride] = narrow<Stored>(from[i]);
  }
}

}  // namespace
}  // namespace fastexit::cpu
