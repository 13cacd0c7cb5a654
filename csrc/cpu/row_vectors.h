// Walking along a dense row in vectors, and folding their lanes.
#pragma once

#include "cpu/bundle.h"
#include "cpu/convert.h"

namespace fastexit::cpu {
namespace {

// A stretch of a row that fills `V`, a vector or a bundle.
template <class V>
struct Whole {
  using Value = V;
  int64_t start;

  template <class Stored>
  FASTEXIT_INLINE V load(const Stored* row, RealOf<V> = 0) const {
    return V::assemble([&](int k) FASTEXIT_INLINE_LAMBDA { return load_vector(row + start + k); });
  }

  template <class Stored>
  FASTEXIT_INLINE void store(Stored* row, const V& value) const {
    value.each_vector([&](int k, Vector<RealOf<V>> part)
                          FASTEXIT_INLINE_LAMBDA { store_vector(row + start + k, part); });
  }

  // Asks for the same stretch of a row that is read later. That row need not exist.
  template <class Stored>
  FASTEXIT_INLINE void prefetch(const Stored* row, int64_t bytes_ahead = 0) const {
    const uintptr_t first = reinterpret_cast<uintptr_t>(row + start) + bytes_ahead;
    for (size_t line = 0; line < V::kWidth * sizeof(Stored); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(first + line), 0, 2);
    }
  }
};

// The end of a row, which is shorter than a vector.
template <class Real>
struct Remainder {
  using Value = Vector<Real>;
  int64_t start;
  int count;

  template <class Stored>
  __attribute__((noinline)) Value load(const Stored* row, Real padding = 0) const {
    Real values[kLanes<Real>];
    Value(padding).store(values);
    for (int k = 0; k < count; ++k) values[k] = widen(row[start + k]);
    return Value::load(values);
  }

  template <class Stored>
  __attribute__((noinline)) void store(Stored* row, Value value) const {
    Stored values[kLanes<Real>];
    store_vector(values, value);
    memcpy(row + start, values, count * sizeof(Stored));
  }

  FASTEXIT_INLINE void prefetch(const void*, int64_t = 0) const {}
};

// Covers [begin, end) with calls of `visit(stretch)`: bundles, then vectors, then a remainder.
template <class Real, int kVectors, class Visit>
FASTEXIT_INLINE void each_stretch(int64_t begin, int64_t end, Visit visit) {
  using Wide = Bundle<Real, kVectors>;
  int64_t at = begin;
  for (; at + Wide::kWidth <= end; at += Wide::kWidth) visit(Whole<Wide>{at});
  if constexpr (kVectors > 1) {
    for (; at + kLanes<Real> <= end; at += kLanes<Real>) visit(Whole<Vector<Real>>{at});
  }
  if (at < end) visit(Remainder<Real>{at, static_cast<int>(end - at)});
}

template <int kDistance>
struct SwapLanes {
  static constexpr int source(int lane) { return lane ^ kDistance; }
};

template <class Real, int kDistance = kLanes<Real> / 2, class Combine>
FASTEXIT_INLINE Real fold_lanes(Vector<Real> v, Combine combine) {
  if constexpr (kDistance == 0) {
    return v.raw[0];
  } else {
    return fold_lanes<Real, kDistance / 2>(combine(v, shuffle<SwapLanes<kDistance>>(v, v)),
                                           combine);
  }
}

template <class Real>
FASTEXIT_INLINE Real sum_of_lanes(Vector<Real> v) {
  return fold_lanes(v, [](auto a, auto b) FASTEXIT_INLINE_LAMBDA { return a + b; });
}

template <class Real>
FASTEXIT_INLINE Real largest_lane(Vector<Real> v) {
  return fold_lanes(v, [](auto a, auto b) FASTEXIT_INLINE_LAMBDA { return larger(a, b); });
}

// Adds a bundle's vectors together.
template <class Real>
FASTEXIT_INLINE Vector<Real> sum_of_vectors(Vector<Real> v) {
  return v;
}
template <class V>
FASTEXIT_INLINE auto sum_of_vectors(const Pair<V>& pair) {
  return sum_of_vectors(pair.low + pair.high);
}

}  // namespace
}  // namespace fastexit::cpu
