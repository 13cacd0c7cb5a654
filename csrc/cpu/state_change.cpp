#include "math/state_change.h"

#include "cpu/reduce_rows.h"
#include "cpu/row_vectors.h"

namespace fastexit::cpu {
namespace {

template <class Stored>
ChangeSums<double> sum_change(const Stored* current, const Stored* previous, int64_t begin,
                              int64_t end) {
  using Real = RealFor<Stored>;
  // A lane adds this few terms before its sum moves to a double, which bounds the rounding error.
  constexpr int kBlockLength = 128 * kLanes<Real>;
  constexpr int kBytesAhead = 2048;
  ChangeSums<double> total;
  for (int64_t first = begin; first < end; first += kBlockLength) {
    ChangeSums<Vector<Real>> sums;
    each_stretch<Real, 1>(first, smaller(first + kBlockLength, end),
                          [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
                            stretch.prefetch(current, kBytesAhead);
                            stretch.prefetch(previous, kBytesAhead);
                            sums.add(stretch.load(current), stretch.load(previous));
                          });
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
