// Rows at different rounds read different planes of the cache, which torch would have to gather.
// A task here is one head of the keys in one row, with the queries that share it.
#include <algorithm>
#include <cmath>

#include "api/decode.h"
#include "cpu/parallel.h"
#include "cpu/row_vectors.h"
#include "cpu/vector_math.h"

namespace fastexit::cpu {
namespace {

template <class Stored>
struct Attention {
  using Real = RealFor<Stored>;
  using V = Vector<Real>;
  static constexpr int kStep = kLanes<Real>;
  static constexpr Real kHidden = -Limits<Real>::kInfinity;
  static constexpr int64_t kPrefetchBytes = 4096;

  const DecodeAttention args;
  const int64_t dim = args.head_dim, steps = ceil_div<int64_t>(dim, kStep);
  const int64_t score_steps = ceil_div<int64_t>(args.length, kStep);

  static const Stored* at(const void* data, int64_t offset) {
    return static_cast<const Stored*>(data) + offset;
  }

  template <class Visit>
  FASTEXIT_INLINE void along_head(Visit visit) const {
    each_stretch<Real, 1>(0, dim, visit);
  }

  void store_entry(int64_t row, int64_t head) const {
    const int64_t from = (row * args.heads + head) * dim;
    for (int64_t copy = 0; copy < args.copies; ++copy) {
      const int64_t to = args.targets[(row * args.copies + copy) * args.heads + head] * dim;
      std::copy_n(at(args.key, from), dim, static_cast<Stored*>(args.keys) + to);
      std::copy_n(at(args.value, from), dim, static_cast<Stored*>(args.values) + to);
    }
  }

  // Each query's scores are followed by kHidden, up to a whole vector.
  void score(const V* queries, const Stored* keys, const Stored* mask, Real* scores) const {
    const Real scale = 1 / std::sqrt(Real(dim));
    std::fill_n(scores, args.group * score_steps * kStep, kHidden);
    for (int64_t token = 0; token < args.length; ++token, keys += dim) {
      const Real bias = widen(mask[token]);
      for (int64_t q = 0; q < args.group && bias != kHidden; ++q) {
        V sum = Real(0);
        along_head([&](auto stretch) FASTEXIT_INLINE_LAMBDA {
          stretch.prefetch(keys, kPrefetchBytes);
          sum = multiply_add(stretch.load(keys), queries[q * steps + stretch.start / kStep], sum);
        });
        scores[q * score_steps * kStep + token] = sum_of_lanes(sum) * scale + bias;
      }
    }
  }

  void softmax(V* scores) const {
    V top = kHidden, total = Real(0);
    for (int64_t k = 0; k < score_steps; ++k) top = larger(top, scores[k]);
    top = largest_lane(top);
    for (int64_t k = 0; k < score_steps; ++k) {
      const V gap = scores[k] - top;
      scores[k] = select(gap == gap, exp_nonpositive(gap), gap);
      total = total + scores[k];
    }
    total = 1 / sum_of_lanes(total);
    for (int64_t k = 0; k < score_steps; ++k) scores[k] = scores[k] * total;
  }

  void mix(const Real* chances, const Stored* values, const Stored* mask, V* sums) const {
    std::fill_n(sums, args.group * steps, V(Real(0)));
    for (int64_t token = 0; token < args.length; ++token, values += dim) {
      for (int64_t q = 0; q < args.group && widen(mask[token]) != kHidden; ++q) {
        const V chance = chances[q * score_steps * kStep + token];
        along_head([&](auto stretch) FASTEXIT_INLINE_LAMBDA {
          stretch.prefetch(values, kPrefetchBytes);
          V& sum = sums[q * steps + stretch.start / kStep];
          sum = multiply_add(stretch.load(values), chance, sum);
        });
      }
    }
  }

  // `heads` holds the queries, and then the results.
  void attend(int64_t task, V* heads, V* scores) const {
    const int64_t row = task / args.heads, head = task % args.heads;
    const int64_t first = task * args.group * dim;
    const int64_t cached = (args.planes[row] * args.heads + head) * args.capacity * dim;
    const Stored* mask = at(args.mask, row * args.length);
    store_entry(row, head);
    for (int64_t q = 0; q < args.group; ++q) {
      along_head([&](auto stretch) FASTEXIT_INLINE_LAMBDA {
        heads[q * steps + stretch.start / kStep] = stretch.load(at(args.query, first + q * dim));
      });
    }
    score(heads, at(args.keys, cached), mask, reinterpret_cast<Real*>(scores));
    for (int64_t q = 0; q < args.group; ++q) softmax(scores + q * score_steps);
    mix(reinterpret_cast<Real*>(scores), at(args.values, cached), mask, heads);
    for (int64_t q = 0; q < args.group; ++q) {
      along_head([&](auto stretch) FASTEXIT_INLINE_LAMBDA {
        stretch.store(static_cast<Stored*>(args.output) + first + q * dim,
                      heads[q * steps + stretch.start / kStep]);
      });
    }
  }

  Status run(int threads) const {
    constexpr int64_t kElementsWorthAThread = 16384;
    const auto attend_all = [&](int64_t begin, int64_t end) {
      const Scratch scratch(args.group * (steps + score_steps) * sizeof(V));
      V* const heads = static_cast<V*>(scratch.data);
      if (!heads) return Status::kOutOfMemory;
      for (int64_t task = begin; task < end; ++task)
        attend(task, heads, heads + args.group * steps);
      return Status::kOk;
    };
    return parallel_ranges(args.rows * args.heads,
                           useful_threads(threads, args.elements(), kElementsWorthAThread),
                           attend_all);
  }
};

bool are_below(const int64_t* indices, int64_t count, int64_t limit) {
  return std::all_of(indices, indices + count, [=](int64_t k) { return 0 <= k && k < limit; });
}

}  // namespace

template <>
Status run<kIsa>(const DecodeAttention& args, int threads) {
  if (!are_below(args.planes, args.rows, args.plane_count) ||
      !are_below(args.targets, args.rows * args.copies * args.heads,
                 args.plane_count * args.heads * args.capacity)) {
    return Status::kBadValue;
  }
  return with_any_storage(
      args.dtype, [&](auto stored) { return Attention<decltype(stored)>{args}.run(threads); });
}

}  // namespace fastexit::cpu
