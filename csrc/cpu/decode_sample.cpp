// A token's Gumbel noise is at most -log of its uniform draw, which the draw's exponent bounds. So
// few tokens can beat the best so far, and only for those are the two logarithms taken.
#include <algorithm>
#include <cmath>

#include "api/decode.h"
#include "cpu/parallel.h"
#include "cpu/row_vectors.h"

namespace fastexit::cpu {
namespace {

using V = Vector<float>;
constexpr float kInfinity = Limits<float>::kInfinity;

FASTEXIT_INLINE FloatBits mix(FloatBits bits) {
  bits = (bits ^ bits >> 16) * 0x21F0AAAD;
  return (bits ^ bits >> 15) * 0x735A2D97;
}

FASTEXIT_INLINE V most_noise(FloatBits bits) {
  using Signed = Integers<float>;
  const auto draw = __builtin_convertvector(Signed(bits >> 1), V::Raw);
  const V exponent = __builtin_convertvector(Signed(draw) >> 23, V::Raw);
  return (V(127 + 31 + 0.01f) - exponent) * 0.6931472f;
}

float noise(uint32_t bits) {
  const float uniform = std::min((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -std::log(-std::log1p(-uniform));
}

template <class Stored>
int64_t sample(const Stored* logits, int64_t width, float temperature, uint32_t factor,
               uint32_t offset) {
  V tops = -kInfinity;
  each_stretch<float, 1>(0, width, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
    const V x = stretch.load(logits, -kInfinity);
    tops = larger(select(x == x, x, kInfinity), tops);
  });
  const float top = largest_lane(tops);
  if (!std::isfinite(top)) return -1;
  FloatBits counters;
  for (int lane = 0; lane < V::kWidth; ++lane) counters[lane] = lane * factor + offset;
  float best = -kInfinity;
  int64_t winner = -1;
  each_stretch<float, 1>(0, width, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
    const V scores = (stretch.load(logits, -kInfinity) - top) / temperature;
    const FloatBits bits = mix(counters + uint32_t(stretch.start) * factor);
    const V bounds = scores + most_noise(bits);
    if (!any(bounds > best)) return;
    for (int lane = 0; lane < V::kWidth; ++lane) {
      if (bounds.raw[lane] <= best) continue;
      const float score = scores.raw[lane] + noise(bits[lane]);
      if (score > best) best = score, winner = stretch.start + lane;
    }
  });
  return winner;
}

}  // namespace

template <>
Status run<kIsa>(const DecodeSample& args, int threads) {
  constexpr int64_t kElementsWorthAThread = 32768;
  threads = useful_threads(threads, args.elements(), kElementsWorthAThread);
  return with_any_storage(args.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if constexpr (std::is_same_v<Stored, double>) {
      return Status::kBadValue;
    } else {
      return parallel_ranges(args.rows, threads, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          args.tokens[row] =
              sample(static_cast<const Stored*>(args.logits) + row * args.width, args.width,
                     args.temperature, args.keys[2 * row], args.keys[2 * row + 1]);
        }
        return Status::kOk;
      });
    }
  });
}

}  // namespace fastexit::cpu
