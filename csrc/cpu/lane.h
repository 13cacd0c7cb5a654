// The CPU's Lane for math/row_scan.h: as many consecutive rows as a bundle of vectors holds.
#pragma once

#include "cpu/vector_math.h"

namespace fastexit::cpu {
namespace {

template <class Real>
FASTEXIT_INLINE void store_as_int64(int64_t* to, Vector<Real> values) {
  constexpr int kWidth = kLanes<Real>;
  const auto whole = __builtin_convertvector(values.raw, Pack<int32_t, kWidth>);
  // The compiler's own widening of a full vector goes through the stack.
#if defined(__AVX512F__)
  if constexpr (kIsSingle<Real>) {
    store_unaligned(to, _mm512_cvtepi32_epi64(_mm512_castsi512_si256(__m512i(whole))));
    store_unaligned(to + 8, _mm512_cvtepi32_epi64(_mm512_extracti64x4_epi64(__m512i(whole), 1)));
    return;
  }
#elif defined(__AVX2__)
  if constexpr (kIsSingle<Real>) {
    store_unaligned(to, _mm256_cvtepi32_epi64(_mm256_castsi256_si128(__m256i(whole))));
    store_unaligned(to + 4, _mm256_cvtepi32_epi64(_mm256_extracti128_si256(__m256i(whole), 1)));
    return;
  }
#endif
  const auto wide = __builtin_convertvector(whole, Pack<int64_t, kWidth>);
  memcpy(to, &wide, sizeof wide);
}

// What the Lanes of both tiles share: their rows of each column.
template <class V>
struct LaneRows {
  using Value = V;
  using Real = RealOf<V>;
  static constexpr bool kReportsBadValues = true;
  static constexpr int kWidth = V::kWidth;

  int64_t first_row;
  int rows;  // The rest of the width is padding.
  Mask<Real> bad;

  template <class Masks>
  FASTEXIT_INLINE void report_bad(const Masks& mask) {
    bad = bad | merged(mask);
  }

  // Padding repeats the last row, so it cannot be a bad value of its own.
  template <class Read>
  FASTEXIT_INLINE V gather(Read read) const {
    alignas(kVectorBytes) Real values[kWidth];
    if (rows == kWidth) {
      for (int k = 0; k < kWidth; ++k) values[k] = read(first_row + k);
    } else {
      gather_padded(read, first_row, rows, values);
    }
    return V::load(values);
  }

  template <class Read>
  __attribute__((cold, noinline)) static void gather_padded(Read read, int64_t first, int rows,
                                                            Real* values) {
    for (int k = 0; k < kWidth; ++k) values[k] = read(first + smaller(k, rows - 1));
  }

  FASTEXIT_INLINE void write(void* column, const V& value) const {
    write_rows(static_cast<Real*>(column),
               [&](Real* to) FASTEXIT_INLINE_LAMBDA { value.store(to); });
  }

  FASTEXIT_INLINE void write_index(int64_t* column, const V& index) const {
    write_rows(column, [&](int64_t* to) FASTEXIT_INLINE_LAMBDA {
      index.each_vector([&](int k, Vector<Real> part)
                            FASTEXIT_INLINE_LAMBDA { store_as_int64(to + k, part); });
    });
  }

  template <class T, class Store>
  FASTEXIT_INLINE void write_rows(T* column, Store store) const {
    T padded[kWidth];
    store(rows == kWidth ? column + first_row : padded);
    if (__builtin_expect(rows < kWidth, false)) copy_rows(padded, column + first_row, rows);
  }

  template <class T>
  __attribute__((cold, noinline)) static void copy_rows(const T* from, T* to, int rows) {
    memcpy(to, from, rows * sizeof(T));
  }
};

}  // namespace
}  // namespace fastexit::cpu
