// Signals of a readout. Memory is read once: a block is searched for its top, and then summed from
// the L1 cache while the next one is fetched.
#include "math/readout.h"

#include "cpu/reduce_rows.h"
#include "cpu/row_vectors.h"
#include "cpu/vector_math.h"

namespace fastexit::cpu {
namespace {

// A lane adds this few terms before its sum moves to a double, which bounds the rounding error.
template <class Real>
constexpr int kBlockLength = 128 * kLanes<Real>;
template <class Real>
constexpr Real kMasked = -Limits<Real>::kInfinity;
template <class Real>
constexpr int kVectors = !kIsSingle<Real>       ? 1
                         : kIsa == Isa::kAvx512 ? 4
                                                : 2;

template <class Real, int kDistance = kLanes<Real> / 2>
FASTEXIT_INLINE TopTwo<double> top_of_lanes(TopTwo<Vector<Real>> top) {
  if constexpr (kDistance == 0) {
    return {top.first.raw[0], top.second.raw[0]};
  } else {
    using Swap = SwapLanes<kDistance>;
    top.merge({shuffle<Swap>(top.first, top.first), shuffle<Swap>(top.second, top.second)});
    return top_of_lanes<Real, kDistance / 2>(top);
  }
}

// The first position in [begin, end) whose logit passes `test`, or `end`.
template <class Stored, class Test>
FASTEXIT_INLINE int64_t find(const Stored* row, int64_t begin, int64_t end, Test test) {
  constexpr int kWidth = kLanes<RealFor<Stored>>;
  int64_t at = begin;
  while (at + kWidth <= end && !any(test(load_vector(row + at)))) at += kWidth;
  while (at < end && !test(widen(row[at]))) ++at;
  return at;
}

template <class Stored, bool kCompare>
FASTEXIT_INLINE void find_tops(Readout<double, kCompare>& readout, const Stored* current,
                               const Stored* previous, int64_t begin, int64_t end) {
  using Real = RealFor<Stored>;
  TopTwo<Vector<Real>> tops;
  Vector<Real> previous_tops = Real(readout.previous_top);
  each_stretch<Real, 1>(begin, end, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
    tops.add(stretch.load(current, kMasked<Real>));
    if constexpr (kCompare) {
      previous_tops = larger(stretch.load(previous, kMasked<Real>), previous_tops);
    }
  });
  const TopTwo<double> top = top_of_lanes(tops);
  if (top.first > readout.top.first) {
    readout.answer = find(current, begin, end,
                          [&](auto x) FASTEXIT_INLINE_LAMBDA { return x == Real(top.first); });
  }
  readout.raise(larger(top.first, readout.top.first), largest_lane(previous_tops));
  readout.top.merge(top);
}

template <class Stored, bool kCompare>
Readout<double, kCompare> summarize(const Stored* current, const Stored* previous, int64_t begin,
                                    int64_t end) {
  using Real = RealFor<Stored>;
  constexpr int kBlockBytes = kBlockLength<Real> * sizeof(Stored);
  Readout<double, kCompare> readout;
  for (int64_t first = begin; first < end; first += kBlockLength<Real>) {
    const int64_t last = smaller(first + kBlockLength<Real>, end);
    find_tops(readout, current, previous, first, last);
    const Real origin = origin_of(Real(readout.top.first));
    const Real previous_origin = origin_of(Real(readout.previous_top));

    SoftmaxSums<Vector<Real>> sums;
    each_stretch<Real, kVectors<Real>>(first, last, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
      const auto v = stretch.load(current, kMasked<Real>) - origin;
      const auto u = kCompare ? stretch.load(previous, kMasked<Real>) - previous_origin : v;
      stretch.prefetch(current, kBlockBytes);
      if constexpr (kCompare) stretch.prefetch(previous, kBlockBytes);
      sums.template add<kCompare>(softmax_terms<kCompare>(v, u),
                                  [](const auto& terms)
                                      FASTEXIT_INLINE_LAMBDA { return sum_of_vectors(terms); });
    });
    readout.sums.template add<kCompare>(
        sums, [](auto sum) FASTEXIT_INLINE_LAMBDA { return sum_of_lanes(sum); });
  }
  if (readout.sums.mass != readout.sums.mass) {
    const int64_t at = find(current, begin, end, [](auto x) { return x != x; });
    if (at < end) readout.first_nan = at;
  }
  return readout;
}

}  // namespace

template <>
Status run<kIsa>(const ReadoutSignals& args, int threads) {
  constexpr int64_t kLogitsWorthAThread = 8192;
  threads = useful_threads(threads, args.elements(), kLogitsWorthAThread);
  return with_any_storage(args.rows.shape.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    return args.kl ? reduce_rows(args, threads, summarize<Stored, true>)
                   : reduce_rows(args, threads, summarize<Stored, false>);
  });
}

}  // namespace fastexit::cpu
