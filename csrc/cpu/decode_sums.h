// Dot products that are kept in vectors, and folded many at a time.
#pragma once

#include "cpu/row_vectors.h"

namespace fastexit::cpu {
namespace {

template <class Real>
FASTEXIT_INLINE Vector<Real> add_products(Vector<Real> a, Vector<Real> b, Vector<Real> sum) {
  return multiply_add(a, b, sum);
}
template <class V>
FASTEXIT_INLINE V add_products(const Pair<V>& a, const Pair<V>& b, V sum) {
  return multiply_add(a.high, b.high, multiply_add(a.low, b.low, sum));
}

// Within each run of 2 * kRun lanes: the first vector's first or second half, then the other's.
template <int kWidth, int kRun, int kHalf>
struct Halves {
  static constexpr int source(int lane) {
    return (lane & ~kRun) + kHalf * kRun + (lane & kRun ? kWidth : 0);
  }
};

// Lane k is the sum of the lanes of `vectors[k]`, which are added in the same order for every k.
template <class Real, int kCount = kLanes<Real>>
FASTEXIT_INLINE Vector<Real> sums_of_lanes(const Vector<Real>* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kRun = kCount / 2;
    const auto a = sums_of_lanes<Real, kRun>(vectors),
               b = sums_of_lanes<Real, kRun>(vectors + kRun);
    return shuffle<Halves<kLanes<Real>, kRun, 0>>(a, b) +
           shuffle<Halves<kLanes<Real>, kRun, 1>>(a, b);
  }
}

}  // namespace
}  // namespace fastexit::cpu
