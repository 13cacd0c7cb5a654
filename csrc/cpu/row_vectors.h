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

// For work that treats all lanes alike, so that they need not follow the row's order. A pair of
// vectors then takes the even and the odd bfloat16 elements, and no value has to cross lanes.
template <class V>
struct Interleaved : Whole<V> {
  using Whole<V>::load;
  using Whole<V>::store;
  using Whole<V>::start;
  using Half = decltype(V::low);
  static constexpr bool kIsLastPair = std::is_same_v<Half, Vector<float>>;

  FASTEXIT_INLINE V load(const BFloat16* row) const {
    if constexpr (kIsLastPair) {
      const auto bits = load_unaligned<FloatBits>(row + start);
      return {typename Half::Raw(bits << 16), typename Half::Raw(bits & 0xffff0000)};
    } else {
      const Interleaved<Half> half{start};
      return {half.load(row), half.load(row + Half::kWidth)};
    }
  }

  FASTEXIT_INLINE void store(BFloat16* row, const V& value) const {
    if constexpr (kIsLastPair) {
      store_unaligned(row + start, rounded_to_bfloat16(value.low) >> 16 |
                                       (rounded_to_bfloat16(value.high) & 0xffff0000));
    } else {
      const Interleaved<Half> half{start};
      half.store(row, value.low);
      half.store(row + Half::kWidth, value.high);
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
template <class Real, int kVectors, template <class> class Stretch = Whole, class Visit>
FASTEXIT_INLINE void each_stretch(int64_t begin, int64_t end, Visit visit) {
  using Wide = Bundle<Real, kVectors>;
  int64_t at = begin;
  for (; at + Wide::kWidth <= end; at += Wide::kWidth) visit(Stretch<Wide>{at});
  if constexpr (kVectors > 1) {
    for (; at + kLanes<Real> <= end; at += kLanes<Real>) visit(Whole<Vector<Real>>{at});
  }
  if (at < end) visit(Remainder<Real>{at, static_cast<int>(end - at)});
}

// A remainder is padded with -inf, which has no mass.
template <class Stretch, class Stored>
FASTEXIT_INLINE auto load_logits(const Stretch& stretch, const Stored* row) {
  using Real = RealFor<Stored>;
  if constexpr (std::is_same_v<Stretch, Remainder<Real>>) {
    return stretch.load(row, -Limits<Real>::kInfinity);
  } else {
    return stretch.load(row);
  }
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
