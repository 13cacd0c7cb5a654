// A SIMD vector exactly as wide as the instruction set that this file is compiled for.
//
// The CPU sources are compiled once for each instruction set. Everything in their headers has
// internal linkage, so that the linker cannot hand AVX-512 code to a caller without it.
#pragma once

#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "api/backends.h"
#include "math/storage.h"

namespace fastexit::cpu {
namespace {

constexpr Isa kIsa = Isa::FASTEXIT_ISA;
constexpr int kVectorBytes = kIsa == Isa::kAvx512 ? 64 : kIsa == Isa::kAvx2 ? 32 : 16;

template <class T, int kCount>
struct PackType {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount>
using Pack = typename PackType<T, kCount>::type;

template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);
template <class Real>
using IntegerOf = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
template <class Real>
using Integers = Pack<IntegerOf<Real>, kLanes<Real>>;

template <class Real>
constexpr bool kIsSingle = sizeof(Real) == 4;
template <class Real>
constexpr int kFractionBits = kIsSingle<Real> ? 23 : 52;
// Adding this rounds a small number to an integer, and leaves that integer in the low bits.
template <class Real>
constexpr Real kRounder = Real(3 * (int64_t{1} << (kFractionBits<Real> - 1)));

template <class P>
FASTEXIT_INLINE P load_unaligned(const void* from) {
  P pack;
  memcpy(&pack, from, sizeof pack);
  return pack;
}

template <class P>
FASTEXIT_INLINE void store_unaligned(void* to, P pack) {
  memcpy(to, &pack, sizeof pack);
}

// One truth value a lane. AVX-512 has registers for these, which compilers' own vector comparisons
// keep leaving.
template <class Real>
struct Mask {
#ifdef __AVX512F__
  using Bits = std::conditional_t<sizeof(Real) == 4, __mmask16, __mmask8>;
#else
  using Bits = Integers<Real>;
#endif
  Bits bits;

  friend FASTEXIT_INLINE Mask operator&(Mask a, Mask b) { return {Bits(a.bits & b.bits)}; }
  friend FASTEXIT_INLINE Mask operator|(Mask a, Mask b) { return {Bits(a.bits | b.bits)}; }
  friend FASTEXIT_INLINE Mask operator!(Mask a) { return {Bits(~a.bits)}; }
  friend FASTEXIT_INLINE Mask merged(Mask a) { return a; }
  friend FASTEXIT_INLINE bool all(Mask a) { return !any(!a); }

  friend FASTEXIT_INLINE bool any(Mask a) {
#if defined(__AVX512F__)
    return a.bits != 0;
#elif defined(__AVX2__)
    return _mm256_movemask_epi8(__m256i(a.bits)) != 0;
#else
    const auto halves = Pack<int64_t, 2>(a.bits);
    return (halves[0] | halves[1]) != 0;
#endif
  }
};

#ifdef __AVX512F__
#define FASTEXIT_COMPARISON(symbol, predicate)                            \
  friend FASTEXIT_INLINE Mask<Real> operator symbol(Vector a, Vector b) { \
    if constexpr (sizeof(Real) == 4)                                      \
      return {_mm512_cmp_ps_mask(a.raw, b.raw, predicate)};               \
    else                                                                  \
      return {_mm512_cmp_pd_mask(a.raw, b.raw, predicate)};               \
  }
#else
#define FASTEXIT_COMPARISON(symbol, predicate)                            \
  friend FASTEXIT_INLINE Mask<Real> operator symbol(Vector a, Vector b) { \
    return {Integers<Real>(a.raw symbol b.raw)};                          \
  }
#endif

// Picks the x86 intrinsic of this width and type, as in _mm256_min_ps.
#if defined(__AVX512F__)
#define FASTEXIT_X86(name, suffix) _mm512_##name##_##suffix
#elif defined(__AVX2__)
#define FASTEXIT_X86(name, suffix) _mm256_##name##_##suffix
#else
#define FASTEXIT_X86(name, suffix) _mm_##name##_##suffix
#endif
#define FASTEXIT_RETURN_X86(name, ...)          \
  if constexpr (sizeof(Real) == 4)              \
    return FASTEXIT_X86(name, ps)(__VA_ARGS__); \
  else                                          \
    return FASTEXIT_X86(name, pd)(__VA_ARGS__)

template <class RealType>
struct Vector {
  using Real = RealType;
  using Raw = Pack<Real, kLanes<Real>>;
  static constexpr int kWidth = kLanes<Real>;
  Raw raw;

  Vector() = default;
  FASTEXIT_INLINE Vector(Raw raw) : raw(raw) {}
  FASTEXIT_INLINE Vector(Real value) : raw(value - Raw{}) {}

  // These two end the recursion of those in cpu/bundle.h.
  template <class Read>
  static FASTEXIT_INLINE Vector assemble(Read read, int lane = 0) {
    return read(lane);
  }
  template <class Write>
  FASTEXIT_INLINE void each_vector(Write write, int lane = 0) const {
    write(lane, *this);
  }

  static FASTEXIT_INLINE Vector load(const Real* from) { return load_unaligned<Raw>(from); }
  // A store through memcpy could alias anything, and would make callers reload their arguments.
  FASTEXIT_INLINE void store(Real* to) const {
    typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));
    *reinterpret_cast<Unaligned*>(to) = raw;
  }

  friend FASTEXIT_INLINE Vector operator-(Vector a) { return -a.raw; }
  friend FASTEXIT_INLINE Vector operator+(Vector a, Vector b) { return a.raw + b.raw; }
  friend FASTEXIT_INLINE Vector operator-(Vector a, Vector b) { return a.raw - b.raw; }
  friend FASTEXIT_INLINE Vector operator*(Vector a, Vector b) { return a.raw * b.raw; }
  friend FASTEXIT_INLINE Vector operator/(Vector a, Vector b) { return a.raw / b.raw; }

  FASTEXIT_COMPARISON(<, _CMP_LT_OQ)
  FASTEXIT_COMPARISON(<=, _CMP_LE_OQ)
  FASTEXIT_COMPARISON(>, _CMP_GT_OQ)
  FASTEXIT_COMPARISON(>=, _CMP_GE_OQ)
  FASTEXIT_COMPARISON(==, _CMP_EQ_OQ)
  FASTEXIT_COMPARISON(!=, _CMP_NEQ_UQ)

  friend FASTEXIT_INLINE Vector select(Mask<Real> condition, Vector yes, Vector no) {
#ifdef __AVX512F__
    FASTEXIT_RETURN_X86(mask_blend, condition.bits, no.raw, yes.raw);
#else
    return condition.bits ? yes.raw : no.raw;
#endif
  }

  friend FASTEXIT_INLINE Vector smaller(Vector a, Vector b) {
#ifdef __SSE2__
    FASTEXIT_RETURN_X86(min, a.raw, b.raw);
#else
    return select(a < b, a, b);
#endif
  }

  friend FASTEXIT_INLINE Vector larger(Vector a, Vector b) {
#ifdef __SSE2__
    FASTEXIT_RETURN_X86(max, a.raw, b.raw);
#else
    return select(a > b, a, b);
#endif
  }

  friend FASTEXIT_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#ifdef __AVX2__
    FASTEXIT_RETURN_X86(fmadd, a.raw, b.raw, c.raw);
#else
    return a * b + c;
#endif
  }

  friend FASTEXIT_INLINE Vector magnitude(Vector a) {
    return Raw(Integers<Real>(a.raw) & ~bit_cast<IntegerOf<Real>>(Real(-0.0)));
  }

  // For a whole exponent from 63 down to a little below that of the least subnormal.
  friend FASTEXIT_INLINE Vector times_power_of_two(Vector a, Vector exponent) {
#ifdef __AVX512F__
    FASTEXIT_RETURN_X86(scalef, a.raw, exponent.raw);
#else
    // The power may be subnormal, so scale by a larger one and then come down.
    constexpr Real kOffset = kRounder<Real> + (kIsSingle<Real> ? 127 : 1023) + 64;
    return a * Raw(Integers<Real>((exponent + kOffset).raw) << kFractionBits<Real>) * Real(0x1p-64);
#endif
  }

  // 2^n as a float, from n + kExponentRounder. It must not be subnormal.
  friend FASTEXIT_INLINE Vector normal_power_of_two(Vector rounded) {
    return Raw(Integers<Real>(rounded.raw) << kFractionBits<Real>);
  }

  // Returns the fraction in [0.75, 1.5) for which a positive, normal `a` is fraction * 2^exponent.
  friend FASTEXIT_INLINE Vector split_exponent(Vector a, Vector& exponent) {
    using Integer = IntegerOf<Real>;
    const auto bits = Integers<Real>(a.raw);
    const auto power = (bits - bit_cast<Integer>(Real(0.75))) >> kFractionBits<Real>;
    exponent = Raw(power + bit_cast<Integer>(kRounder<Real>)) - kRounder<Real>;
    return Raw(bits - (power << kFractionBits<Real>));
  }
};

template <class Pattern, class P, int... kLane>
FASTEXIT_INLINE P shuffle_lanes(P a, P b, std::integer_sequence<int, kLane...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(kLane)...});
#endif
}

// Lane i of the result is lane Pattern::source(i) of `a` and `b` laid end to end.
template <class Pattern, class Real>
FASTEXIT_INLINE Vector<Real> shuffle(Vector<Real> a, Vector<Real> b) {
  return shuffle_lanes<Pattern>(a.raw, b.raw, std::make_integer_sequence<int, kLanes<Real>>{});
}

}  // namespace
}  // namespace fastexit::cpu

template <class Real>
struct fastexit::ScalarOf<fastexit::cpu::Vector<Real>> {
  using type = Real;
};
