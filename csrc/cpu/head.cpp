// Cross-entropy in place. A row comes from memory once: a block is searched for its top and summed
// from the L1 cache, and the gradient is then written while the row is still in the L2 cache.
#include "math/head.h"

#include "cpu/parallel.h"
#include "cpu/row_vectors.h"
#include "cpu/vector_math.h"

namespace fastexit::cpu {
namespace {

// A lane adds few terms before its sum moves to a double, which bounds the rounding error.
template <class Real>
constexpr int kBlockLength = 128 * kLanes<Real>;
template <class Real>
constexpr int kVectors = kIsSingle<Real> && kIsa != Isa::kBaseline ? 4 : 2;

// No lane has to know its position, so bfloat16 needs no shuffles.
template <class Real, class Visit>
FASTEXIT_INLINE void each_logit(int64_t begin, int64_t end, Visit visit) {
  each_stretch<Real, kVectors<Real>, Interleaved>(begin, end, visit);
}

template <class Real>
FASTEXIT_INLINE Vector<Real> largest_vector(Vector<Real> v) {
  return v;
}
template <class V>
FASTEXIT_INLINE auto largest_vector(const Pair<V>& pair) {
  return largest_vector(larger(pair.low, pair.high));
}

template <class Stored>
Normalizer<double> normalizer_of(const Stored* row, int64_t length) {
  using Real = RealFor<Stored>;
  Normalizer<double> whole;
  for (int64_t first = 0; first < length; first += kBlockLength<Real>) {
    const int64_t last = smaller(first + kBlockLength<Real>, length);
    // A NaN may hide a top here, but it spoils the sum in any case.
    Vector<Real> tops = -Limits<Real>::kInfinity, sums = Real(0);
    each_logit<Real>(first, last, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
      tops = raised_to(tops, largest_vector(load_logits(stretch, row)));
    });
    whole.raise(largest_lane(tops));
    const Real origin = origin_of(Real(whole.top));
    each_logit<Real>(first, last, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
      stretch.prefetch(row, kBlockLength<Real> * sizeof(Stored));
      sums = sums + sum_of_vectors(softmax_weight(load_logits(stretch, row) - origin));
    });
    whole.mass += sum_of_lanes(sums);
  }
  return whole;
}

template <class Stored>
void run_row(const CrossEntropy& args, int64_t index) {
  using Real = RealFor<Stored>;
  HeadRow<Stored> row(args, index);
  row.normalize(normalizer_of(row.logits, args.vocabulary));
  static_cast<Real*>(args.losses)[index] = row.loss();
  if (!args.weights) return;
  if (row.is_unused()) {
    memset(row.logits, 0, args.vocabulary * sizeof(Stored));
    return;
  }
  each_logit<Real>(0, args.vocabulary, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
    stretch.prefetch(row.logits, args.row_stride * sizeof(Stored));
    stretch.store(row.logits, row.gradient(load_logits(stretch, row.logits)));
  });
  row.write_target_gradient();
}

}  // namespace

template <>
Status run<kIsa>(const CrossEntropy& args, int threads) {
  constexpr int64_t kLogitsWorthAThread = 8192;
  threads = useful_threads(threads, args.elements(), kLogitsWorthAThread);
  return with_any_storage(args.dtype, [&](auto stored) {
    return parallel_ranges(args.rows, threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) run_row<decltype(stored)>(args, row);
      return Status::kOk;
    });
  });
}

}  // namespace fastexit::cpu
