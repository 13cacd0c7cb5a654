// Two SIMD vectors, or two bundles, that go through each operation together.
//
// A sigmoid is a chain of some twenty dependent instructions, and a core looks ahead too little to
// overlap enough such chains. Interleaving them in the program keeps its arithmetic units busy.
#pragma once

#include "cpu/vector.h"

namespace fastexit::cpu {
namespace {

template <class M>
struct MaskPair {
  M low, high;
  using P = const MaskPair&;

  friend FASTEXIT_INLINE MaskPair operator&(P a, P b) { return {a.low & b.low, a.high & b.high}; }
  friend FASTEXIT_INLINE MaskPair operator|(P a, P b) { return {a.low | b.low, a.high | b.high}; }
  friend FASTEXIT_INLINE MaskPair operator!(P a) { return {!a.low, !a.high}; }
  friend FASTEXIT_INLINE auto merged(P a) { return merged(a.low | a.high); }
  friend FASTEXIT_INLINE bool any(P a) { return any(a.low | a.high); }
  friend FASTEXIT_INLINE bool all(P a) { return all(a.low & a.high); }
};

#define FASTEXIT_PAIRWISE(Result, symbol)                   \
  friend FASTEXIT_INLINE Result operator symbol(P a, P b) { \
    return {a.low symbol b.low, a.high symbol b.high};      \
  }

template <class V>
struct Pair {
  using Real = RealOf<V>;
  using P = const Pair&;
  using Masks = MaskPair<decltype(std::declval<V>() < std::declval<V>())>;
  static constexpr int kWidth = 2 * V::kWidth;
  V low, high;

  Pair() = default;
  FASTEXIT_INLINE Pair(const V& low, const V& high) : low(low), high(high) {}
  FASTEXIT_INLINE Pair(Real value) : low(value), high(value) {}

  // Calls `read(lane)` for the first lane of each vector.
  template <class Read>
  static FASTEXIT_INLINE Pair assemble(Read read, int lane = 0) {
    return {V::assemble(read, lane), V::assemble(read, lane + V::kWidth)};
  }

  // Calls `write(lane, vector)` with the first lane of each vector.
  template <class Write>
  FASTEXIT_INLINE void each_vector(Write write, int lane = 0) const {
    low.each_vector(write, lane);
    high.each_vector(write, lane + V::kWidth);
  }

  static FASTEXIT_INLINE Pair load(const Real* from) {
    return {V::load(from), V::load(from + V::kWidth)};
  }

  FASTEXIT_INLINE void store(Real* to) const {
    low.store(to);
    high.store(to + V::kWidth);
  }

  FASTEXIT_PAIRWISE(Pair, +)
  FASTEXIT_PAIRWISE(Pair, -)
  FASTEXIT_PAIRWISE(Pair, *)
  FASTEXIT_PAIRWISE(Pair, /)
  FASTEXIT_PAIRWISE(Masks, <)
  FASTEXIT_PAIRWISE(Masks, <=)
  FASTEXIT_PAIRWISE(Masks, >)
  FASTEXIT_PAIRWISE(Masks, >=)
  FASTEXIT_PAIRWISE(Masks, ==)
  FASTEXIT_PAIRWISE(Masks, !=)

  friend FASTEXIT_INLINE Pair operator-(P a) { return {-a.low, -a.high}; }
  friend FASTEXIT_INLINE Pair magnitude(P a) { return {magnitude(a.low), magnitude(a.high)}; }

  friend FASTEXIT_INLINE Pair select(const Masks& condition, P yes, P no) {
    return {select(condition.low, yes.low, no.low), select(condition.high, yes.high, no.high)};
  }

  friend FASTEXIT_INLINE Pair smaller(P a, P b) {
    return {smaller(a.low, b.low), smaller(a.high, b.high)};
  }

  friend FASTEXIT_INLINE Pair larger(P a, P b) {
    return {larger(a.low, b.low), larger(a.high, b.high)};
  }

  friend FASTEXIT_INLINE Pair multiply_add(P a, P b, P c) {
    return {multiply_add(a.low, b.low, c.low), multiply_add(a.high, b.high, c.high)};
  }

  friend FASTEXIT_INLINE Pair times_power_of_two(P a, P exponent) {
    return {times_power_of_two(a.low, exponent.low), times_power_of_two(a.high, exponent.high)};
  }

  friend FASTEXIT_INLINE Pair normal_power_of_two(P a) {
    return {normal_power_of_two(a.low), normal_power_of_two(a.high)};
  }

  friend FASTEXIT_INLINE Pair split_exponent(P a, Pair& exponent) {
    return {split_exponent(a.low, exponent.low), split_exponent(a.high, exponent.high)};
  }
};

template <class Real, int kVectors>
struct BundleType {
  using type = Pair<typename BundleType<Real, kVectors / 2>::type>;
};
template <class Real>
struct BundleType<Real, 1> {
  using type = Vector<Real>;
};

// `kVectors` is a power of two.
template <class Real, int kVectors>
using Bundle = typename BundleType<Real, kVectors>::type;

}  // namespace
}  // namespace fastexit::cpu

template <class V>
struct fastexit::ScalarOf<fastexit::cpu::Pair<V>> : fastexit::ScalarOf<V> {};
