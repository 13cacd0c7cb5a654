// Signals of a readout. Memory is read once: a block is searched for its top, and then summed from
// the L1 cache while the next one is fetched.
#include "math/signals_readout.h"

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
// More vectors at once would spill too many registers.
template <class Real, bool kCompare>
constexpr int kVectors =
    kIsSingle<Real> && (kIsa == Isa::kAvx512 || (kIsa == Isa::kAvx2 && !kCompare)) ? 4 : 2;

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

// Returns whether every logit is near enough to its top to need no guard.
template <class Stored, bool kCompare>
FASTEXIT_INLINE bool find_tops(Readout<double, kCompare>& readout, const Stored* current,
                               const Stored* previous, int64_t begin, int64_t end) {
  using Real = RealFor<Stored>;
  TopTwo<Vector<Real>> tops;
  Vector<Real> previous_tops = Real(readout.previous_top);
  Vector<Real> least = -kMasked<Real>, previous_least = least;
  each_stretch<Real, 2, Interleaved>(begin, end, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
    load_logits(stretch, current).each_vector([&](int, Vector<Real> x) FASTEXIT_INLINE_LAMBDA {
      tops.add(x);
      least = smaller(x, least);
    });
    if constexpr (kCompare) {
      load_logits(stretch, previous).each_vector([&](int, Vector<Real> x) FASTEXIT_INLINE_LAMBDA {
        previous_tops = larger(x, previous_tops);
        previous_least = smaller(x, previous_least);
      });
    }
  });
  const TopTwo<double> top = top_of_lanes(tops);
  if (top.first > readout.top.first) {
    readout.answer = find(current, begin, end,
                          [&](auto x) FASTEXIT_INLINE_LAMBDA { return x == Real(top.first); });
  }
  readout.raise(larger(top.first, readout.top.first), largest_lane(previous_tops));
  readout.top.merge(top);
  return all(least - Real(readout.top.first) >= kLeastLogit<Real>) &&
         (!kCompare || all(previous_least - Real(readout.previous_top) >= kLeastLogit<Real>));
}

template <class Stored, bool kCompare>
Readout<double, kCompare> summarize(const Stored* current, const Stored* previous, int64_t begin,
                                    int64_t end) {
  using Real = RealFor<Stored>;
  constexpr int kBlockBytes = kBlockLength<Real> * sizeof(Stored);
  Readout<double, kCompare> readout;
  for (int64_t first = begin; first < end; first += kBlockLength<Real>) {
    const int64_t last = smaller(first + kBlockLength<Real>, end);
    const bool is_narrow = find_tops(readout, current, previous, first, last);
    const Real origin = origin_of(Real(readout.top.first));
    const Real previous_origin = origin_of(Real(readout.previous_top));

    SoftmaxSums<Vector<Real>> sums;
    const auto add_block = [&](auto guarded) FASTEXIT_INLINE_LAMBDA {
      each_stretch<Real, kVectors<Real, kCompare>, Interleaved>(
          first, last, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
            const auto v = load_logits(stretch, current) - origin;
            const auto u = kCompare ? load_logits(stretch, previous) - previous_origin : v;
            stretch.prefetch(current, kBlockBytes);
            if constexpr (kCompare) stretch.prefetch(previous, kBlockBytes);
            sums.template add<kCompare>(
                with_logit<kCompare, decltype(guarded)::value>(v, u),
                [](const auto& terms) FASTEXIT_INLINE_LAMBDA { return sum_of_vectors(terms); });
          });
    };
    // The guards are a fifth of the work. Only floats are worth a second copy without them.
    is_narrow ? add_block(std::bool_constant<!kIsSingle<Real>>{}) : add_block(std::true_type{});
    readout.sums.template add<kCompare>(
        sums, [](auto sum) FASTEXIT_INLINE_LAMBDA { return sum_of_lanes(sum); });
  }
  if (readout.sums.mass != readout.sums.mass) {
    const int64_t at = find(current, begin, end, [](auto x) { return x != x; });
    if (at < end) readout.first_nan = at;
  }
  return readout;
}

// Up to this vocabulary, folding lanes would cost more than the sums, so each row gets one lane.
constexpr int kShortRow = 64;

// columns[k] holds logit k of `count` rows. The other lanes are left as they were.
template <class Real>
void transpose_rows(const RowShape& shape, const Rows& rows, int64_t first, int count,
                    Real (*columns)[kLanes<Real>]) {
  with_storage<Real>(shape.dtype, [&](auto stored) FASTEXIT_INLINE_LAMBDA {
    const int length = shape.length;
    for (int lane = 0; lane < count; ++lane) {
      const auto* const row = rows.at<decltype(stored)>(shape.locate(first + lane));
      for (int k = 0; k < length; ++k) columns[k][lane] = widen(row[k]);
    }
  });
}

template <class Real, bool kCompare>
Status run_short_rows(const ReadoutSignals& args, int64_t begin, int64_t end) {
  using V = Vector<Real>;
  const RowShape& shape = args.rows.shape;
  alignas(kVectorBytes) Real current[kShortRow][V::kWidth] = {},
                             previous[kShortRow][V::kWidth] = {};
  for (int64_t first = begin; first < end; first += V::kWidth) {
    const int count = smaller<int64_t>(end - first, V::kWidth);
    transpose_rows(shape, args.rows.current, first, count, current);
    if constexpr (kCompare) transpose_rows(shape, args.rows.previous, first, count, previous);

    TopTwo<V> top;
    V previous_top = kMasked<Real>, answer = Real(0);
    Mask<Real> saw_nan{};
    for (int k = 0; k < shape.length; ++k) {
      const V logit = V::load(current[k]);
      answer = select(!(saw_nan | (logit <= top.first)), V(k), answer);
      saw_nan = saw_nan | (logit != logit);
      top.add(logit);
      previous_top = larger(V::load(previous[k]), previous_top);
    }
    SoftmaxSums<V> sums;
    for (int k = 0; k < shape.length; ++k) {
      sums = with_logit<kCompare>(V::load(current[k]) - origin_of(top.first),
                                  V::load(previous[k]) - origin_of(previous_top), sums);
    }

    const auto write = [&](void* column, V values) FASTEXIT_INLINE_LAMBDA {
      Real* const to = static_cast<Real*>(column);
      count == V::kWidth ? values.store(to + first)
                         : Remainder<Real>{first, count}.store(to, values);
    };
    for (int lane = 0; lane < count; ++lane) args.answer[first + lane] = answer.raw[lane];
    write(args.confidence, sums.confidence());
    write(args.margin, sums.margin(top));
    write(args.entropy, sums.entropy());
    if constexpr (kCompare) write(args.kl, sums.kl());
  }
  return Status::kOk;
}

template <class Stored, bool kCompare>
Status run_readout(const ReadoutSignals& args, int threads) {
  const RowShape& shape = args.rows.shape;
  if (shape.length > kShortRow) return reduce_rows(args, threads, summarize<Stored, kCompare>);
  return parallel_ranges(shape.rows, threads, [&](int64_t begin, int64_t end) {
    return run_short_rows<RealFor<Stored>, kCompare>(args, begin, end);
  });
}

}  // namespace

template <>
Status run<kIsa>(const ReadoutSignals& args, int threads) {
  constexpr int64_t kLogitsWorthAThread = 8192;
  threads = useful_threads(threads, args.elements(), kLogitsWorthAThread);
  return with_any_storage(args.rows.shape.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    return args.kl ? run_readout<Stored, true>(args, threads)
                   : run_readout<Stored, false>(args, threads);
  });
}

}  // namespace fastexit::cpu
