// The two kinds of arithmetic in a matmul. Each walks a weight's row by cache lines, and splits a
// line into `kParts` operands. `pack` puts an input row in the same order, `stride` operands apart,
// and returns the factor that its sums then need.
#pragma once

#include <algorithm>

#include "cpu/row_vectors.h"

namespace fastexit::cpu {
namespace {

constexpr int kLineBytes = 64;
// An integer sum cannot overflow within so many calls of `add`.
constexpr int kMostIntegerTerms = 256;

// Calls `visit(elements)` for each run of `kCount` in a row. The last is filled up with zeros.
template <int kCount, class T, class Visit>
FASTEXIT_INLINE void each_padded_run(const T* row, int64_t width, Visit visit) {
  int64_t at = 0;
  for (; at + kCount <= width; at += kCount) visit(row + at);
  if (at == width) return;
  T rest[kCount] = {};
  std::copy(row + at, row + width, rest);
  visit(rest);
}

template <class Stored>
struct FloatTerms {
  using Weight = Stored;
  using Real = RealFor<Stored>;
  using Operand = Vector<Real>;
  static constexpr int kColumns = kLineBytes / sizeof(Weight), kParts = kColumns / kLanes<Real>;

  static FASTEXIT_INLINE Operand load(const Stored* line, int part) {
    if constexpr (std::is_same_v<Stored, BFloat16>) {
      // The even elements and then the odd ones, so that no value has to cross lanes.
      const auto bits = load_unaligned<FloatBits>(line + part / 2 * 2 * kLanes<Real>);
      return typename Operand::Raw(part % 2 ? bits & 0xffff0000 : bits << 16);
    } else {
      return load_vector(line + part * kLanes<Real>);
    }
  }

  static Real pack(const Stored* row, int64_t width, Operand* to, int stride) {
    each_padded_run<kColumns>(row, width, [&](const Stored* line) FASTEXIT_INLINE_LAMBDA {
      for (int part = 0; part < kParts; ++part, to += stride) *to = load(line, part);
    });
    return 1;
  }

  static FASTEXIT_INLINE Operand zero() { return Real(0); }
  static FASTEXIT_INLINE Operand add(Operand x, Operand w, Operand sum) {
#ifdef __AVX2__
    if constexpr (kIsSingle<Real>) {
      // From the intrinsic, GCC moves the sums between registers and spills some, at a cost of 10%.
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(w.raw));
      return sum;
    }
#endif
    return multiply_add(x, w, sum);
  }
  static FASTEXIT_INLINE Vector<Real> total(Operand sum) { return sum; }
};

// int8 weights, times inputs that are rounded to 16 bits with one scale a row. Without VNNI these
// multiply as fast as 8-bit inputs do, and the rounding stays far below that of the weights.
template <class Stored>
struct IntegerTerms {
  using Weight = int8_t;
  using Real = float;
  using V = Vector<float>;
  using Operand = Integers<float>;  // Two 16-bit values a lane, or one sum.
  static constexpr int kPairs = kLanes<float>;
  using Shorts = Pack<int16_t, 2 * kPairs>;
  static constexpr int kColumns = kLineBytes, kParts = kColumns / (2 * kPairs);

  static FASTEXIT_INLINE Operand load(const int8_t* line, int part) {
    const auto codes = load_unaligned<Pack<int8_t, 2 * kPairs>>(line + part * 2 * kPairs);
#if defined(__AVX512F__)
    return Operand(_mm512_cvtepi8_epi16(__m256i(codes)));
#elif defined(__AVX2__)
    return Operand(_mm256_cvtepi8_epi16(__m128i(codes)));
#else
    return Operand(__builtin_convertvector(codes, Shorts));
#endif
  }

  static float pack(const Stored* row, int64_t width, Operand* to, int stride) {
    V top = 0x1p-100f, poison = 0.f;  // The second turns NaN with any value that is not finite.
    each_padded_run<kPairs>(row, width, [&](const Stored* run) FASTEXIT_INLINE_LAMBDA {
      const V x = load_vector(run);
      top = larger(magnitude(x), top);
      poison = poison + x * 0.f;
    });
    const float largest = largest_lane(top), factor = 32767 / largest;
    each_padded_run<kColumns>(row, width, [&](const Stored* line) FASTEXIT_INLINE_LAMBDA {
      for (int part = 0; part < kParts; ++part, to += stride, line += 2 * kPairs) {
        const V low = multiply_add(load_vector(line), factor, kRounder<float>);
        const V high = multiply_add(load_vector(line + kPairs), factor, kRounder<float>);
        *to = Operand(shuffle_lanes<EvenLanes>(Shorts(low.raw), Shorts(high.raw),
                                               std::make_integer_sequence<int, 2 * kPairs>{}));
      }
    });
    return largest / 32767 + sum_of_lanes(poison);
  }

  static FASTEXIT_INLINE Operand zero() { return Operand{}; }
  static FASTEXIT_INLINE Operand add(Operand x, Operand w, Operand sum) {
#ifdef __AVX2__
    using Bits = Pack<long long, kPairs / 2>;
    sum += Operand(FASTEXIT_X86(madd, epi16)(Bits(x), Bits(w)));
    asm volatile("" : "+v"(sum));  // Or GCC reorders the additions, and spills the sums.
    return sum;
#else
    const auto low = [](Operand pairs) { return Operand(FloatBits(pairs) << 16) >> 16; };
    return sum + low(x) * low(w) + (x >> 16) * (w >> 16);
#endif
  }
  static FASTEXIT_INLINE V total(Operand sum) { return __builtin_convertvector(sum, V::Raw); }

 private:
  struct EvenLanes {
    static constexpr int source(int lane) { return 2 * lane; }
  };
};

}  // namespace
}  // namespace fastexit::cpu
