#include "math/signals_state_change.h"

#include "cpu/reduce_rows.h"
#include "cpu/row_vectors.h"

namespace fastexit::cpu {
namespace {

// Even and odd vectors go to sums of their own, so that one need not wait for the other.
template <class Real, class V>
FASTEXIT_INLINE void add_vectors(ChangeSums<Vector<Real>>& even, ChangeSums<Vector<Real>>& odd,
                                 const V& now, const V& before) {
  if constexpr (std::is_same_v<V, Vector<Real>>) {
    even.add(now, before);
  } else {
    add_vectors(even, odd, now.low, before.low);
    add_vectors(odd, even, now.high, before.high);
  }
}

template <class Stored>
ChangeSums<double> sum_change(const Stored* current, const Stored* previous, int64_t begin,
                              int64_t end) {
  using Real = RealFor<Stored>;
  // A lane adds 128 terms before its sum moves to a double, which bounds the rounding error.
  constexpr int kBlockLength = 2 * 128 * kLanes<Real>;
  constexpr int kBytesAhead = 2048;
  ChangeSums<double> total;
  for (int64_t first = begin; first < end; first += kBlockLength) {
    ChangeSums<Vector<Real>> sums, odd;
    each_stretch<Real, 4, Interleaved>(
        first, smaller(first + kBlockLength, end), [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
          stretch.prefetch(current, kBytesAhead);
          stretch.prefetch(previous, kBytesAhead);
          add_vectors(sums, odd, stretch.load(current), stretch.load(previous));
        });
    sums.merge(odd);
    total.merge({sum_of_lanes(sums.difference_squares), sum_of_lanes(sums.squares),
                 sum_of_lanes(sums.previous_squares), sum_of_lanes(sums.products)});
  }
  return total;
}

}  // namespace

template <>
Status run<kIsa>(const StateChange& args, int threads) {
  constexpr int64_t kElementsWorthAThread = 32768;
  threads = useful_threads(threads, args.elements(), kElementsWorthAThread);
  return with_any_storage(args.rows.shape.dtype, [&](auto stored) {
    return reduce_rows(args, threads, sum_change<decltype(stored)>);
  });
}

}  // namespace fastexit::cpu
