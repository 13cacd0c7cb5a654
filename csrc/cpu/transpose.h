// Turns one vector's worth of rows, stored row after row, into one vector a round, and back.
#pragma once

#include "cpu/convert.h"

namespace fastexit::cpu {
namespace {

template <int kOdd>
struct EveryOther {
  static constexpr int source(int lane) { return 2 * lane + kOdd; }
};

// Alternates lanes from the low or high half of each group of `kGroup` lanes of two vectors.
template <class Real, int kGroup, int kHigh>
struct Alternate {
  static constexpr int source(int lane) {
    const int within = lane % kGroup;
    return lane - within + kHigh * kGroup / 2 + within / 2 + within % 2 * kLanes<Real>;
  }
};

// Within each group of lanes, rotates the bits of (vector number, lane number) left by one. Doing
// so log2(n) times moves an n-way vector number into the lanes.
template <int kGroup, class Real, int kCount>
FASTEXIT_INLINE void zip(Vector<Real> (&v)[kCount]) {
  Vector<Real> out[kCount];
  for (int i = 0; i < kCount / 2; ++i) {
    out[2 * i] = shuffle<Alternate<Real, kGroup, 0>>(v[i], v[i + kCount / 2]);
    out[2 * i + 1] = shuffle<Alternate<Real, kGroup, 1>>(v[i], v[i + kCount / 2]);
  }
  for (int i = 0; i < kCount; ++i) v[i] = out[i];
}

// The inverse of `zip` over whole vectors.
template <class Real, int kCount>
FASTEXIT_INLINE void unzip(Vector<Real> (&v)[kCount]) {
  Vector<Real> out[kCount];
  for (int i = 0; i < kCount / 2; ++i) {
    out[i] = shuffle<EveryOther<0>>(v[2 * i], v[2 * i + 1]);
    out[i + kCount / 2] = shuffle<EveryOther<1>>(v[2 * i], v[2 * i + 1]);
  }
  for (int i = 0; i < kCount; ++i) v[i] = out[i];
}

// The low or the high halves of two vectors.
template <class Real, int kHigh>
struct Halves {
  static constexpr int kHalf = kLanes<Real> / 2;
  static constexpr int source(int lane) { return lane + (kHigh + lane / kHalf) * kHalf; }
};

// AVX2 pays several times as much for a shuffle that takes single lanes across 128 bits.
template <class Real>
constexpr bool kShufflesHalves = kIsa == Isa::kAvx2 && kIsSingle<Real>;

// Four vectors that hold rows of four rounds become one vector a round.
template <class Real>
FASTEXIT_INLINE void fours_to_rounds(Vector<Real> (&v)[4]) {
  if constexpr (kShufflesHalves<Real>) {
    const Vector<Real> rows[] = {v[0], v[1], v[2], v[3]};
    for (int i = 0; i < 2; ++i) {
      v[2 * i] = shuffle<Halves<Real, 0>>(rows[i], rows[i + 2]);
      v[2 * i + 1] = shuffle<Halves<Real, 1>>(rows[i], rows[i + 2]);
    }
    zip<4>(v);
    zip<4>(v);
  } else {
    unzip(v);
    unzip(v);
  }
}

template <class Real>
FASTEXIT_INLINE void rounds_to_fours(Vector<Real> (&v)[4]) {
  constexpr int kGroup = kShufflesHalves<Real> ? 4 : kLanes<Real>;
  zip<kGroup>(v);
  zip<kGroup>(v);
  if constexpr (kShufflesHalves<Real>) {
    const Vector<Real> rows[] = {v[0], v[1], v[2], v[3]};
    for (int i = 0; i < 2; ++i) {
      v[i] = shuffle<Halves<Real, 0>>(rows[2 * i], rows[2 * i + 1]);
      v[i + 2] = shuffle<Halves<Real, 1>>(rows[2 * i], rows[2 * i + 1]);
    }
  }
}

// A vector's worth of dense rows of four rounds. A round's vector is at plane + round * pitch.
template <class Stored, class Real>
FASTEXIT_INLINE void load_fours(const Stored* rows, Real* plane, int pitch) {
  Vector<Real> v[4];
  for (int j = 0; j < 4; ++j) v[j] = load_vector(rows + j * kLanes<Real>);
  fours_to_rounds(v);
  for (int j = 0; j < 4; ++j) v[j].store(plane + j * pitch);
}

template <class Real, class Stored>
FASTEXIT_INLINE void store_fours(const Real* plane, int pitch, Stored* rows) {
  Vector<Real> v[4];
  for (int j = 0; j < 4; ++j) v[j] = Vector<Real>::load(plane + j * pitch);
  rounds_to_fours(v);
  for (int j = 0; j < 4; ++j) store_vector(rows + j * kLanes<Real>, v[j]);
}

// A block is the rounds that fit in 128 bits, the span within which shuffles are cheap on every
// instruction set.
template <class Real>
constexpr int kBlockRounds = 16 / sizeof(Real);

// Fills a vector with blocks that lie `step` elements apart.
template <class Real>
FASTEXIT_INLINE Vector<Real> load_blocks(const Real* from, [[maybe_unused]] int step) {
  using Raw = typename Vector<Real>::Raw;
#ifdef __AVX2__
  const auto block = [&](int k) { return load_unaligned<__m128>(from + k * step); };
#ifdef __AVX512F__
  const __m512 low = _mm512_insertf32x4(_mm512_castps128_ps512(block(0)), block(1), 1);
  return Raw(_mm512_insertf32x4(_mm512_insertf32x4(low, block(2), 2), block(3), 3));
#else
  return Raw(_mm256_set_m128(block(1), block(0)));
#endif
#else
  return load_unaligned<Raw>(from);
#endif
}

template <int kBlock, class Real>
FASTEXIT_INLINE void store_block(Real* to, Vector<Real> v) {
#if defined(__AVX512F__)
  store_unaligned(to, _mm512_extractf32x4_ps(__m512(v.raw), kBlock));
#elif defined(__AVX2__)
  store_unaligned(to, _mm256_extractf128_ps(__m256(v.raw), kBlock));
#else
  v.store(to);
#endif
}

// Stores rows in rising order, so that a block that runs past its row's end is overwritten.
template <class Real, int kCount, int... kBlock>
FASTEXIT_INLINE void store_rows(Real* to, int rounds, const Vector<Real> (&v)[kCount],
                                std::integer_sequence<int, kBlock...>) {
  const auto store_group = [&](auto block) FASTEXIT_INLINE_LAMBDA {
    for (int j = 0; j < kCount; ++j) {
      store_block<decltype(block)::value>(to + (block * kCount + j) * rounds, v[j]);
    }
  };
  (store_group(std::integral_constant<int, kBlock>{}), ...);
}

// Both work in whole blocks: `rows` needs a block of slack at its end, and `plane` needs its rounds
// rounded up to a block. A round's vector is at plane + round * pitch.
template <class Real>
FASTEXIT_INLINE void rows_to_rounds(const Real* rows, int rounds, Real* plane, int pitch) {
  constexpr int kSize = kBlockRounds<Real>;
  for (int first = 0; first < rounds; first += kSize) {
    Vector<Real> v[kSize];
    for (int j = 0; j < kSize; ++j) v[j] = load_blocks(rows + j * rounds + first, kSize * rounds);
    for (int n = 1; n < kSize; n *= 2) zip<kSize>(v);
    for (int j = 0; j < kSize; ++j) v[j].store(plane + (first + j) * pitch);
  }
}

template <class Real>
FASTEXIT_INLINE void rounds_to_rows(const Real* plane, int pitch, Real* rows, int rounds) {
  constexpr int kSize = kBlockRounds<Real>;
  // Last block first, since it may run into the start of the next row.
  for (int first = (rounds - 1) / kSize * kSize; first >= 0; first -= kSize) {
    Vector<Real> v[kSize];
    for (int j = 0; j < kSize; ++j) v[j] = Vector<Real>::load(plane + (first + j) * pitch);
    for (int n = 1; n < kSize; n *= 2) zip<kSize>(v);
    store_rows(rows + first, rounds, v, std::make_integer_sequence<int, kVectorBytes / 16>{});
  }
}

}  // namespace
}  // namespace fastexit::cpu
