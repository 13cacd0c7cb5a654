// Attention over the paged cache. One launch stores the new keys and values. In the next, a block
// takes one head of one row: its warps share out the tokens, each with an online softmax of its
// own, and their lanes lie along a key. The order of the sums depends on the row alone.
//
// Raising would take a sync with the host, so an index out of range makes its row NaN.
#include "api/decode.h"
#include "cuda/launch.cuh"
#include "math/signals_readout.h"

namespace fastexit::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
// A warp has the loads of this many tokens under way at once.
constexpr int kTokens = 8;
// A lane sums this many items of the output. A wider head takes several blocks.
constexpr int kLaneItems = 4, kSlice = kLaneItems * kWarpSize;

template <class Stored>
__global__ void __launch_bounds__(kThreads) store_kernel(const CachedAttention args) {
  const int64_t row = blockIdx.x, slot = args.slots[row];
  if (slot < 0 || slot >= args.slot_count) return;
  const auto copy = [&](const void* from, void* pool, int64_t size) {
    for (int64_t k = threadIdx.x; k < size; k += kThreads) {
      static_cast<Stored*>(pool)[slot * size + k] =
          static_cast<const Stored*>(from)[row * size + k];
    }
  };
  copy(args.key, args.keys, args.kv_heads * args.dim);
  copy(args.value, args.values, args.kv_heads * args.value_dim);
}

// What one warp found. Its weights are measured from `top`.
template <class Real>
struct WarpSums {
  Real top, mass, values[kSlice];
};

template <class Stored>
__global__ void __launch_bounds__(kThreads)
    attend_kernel(const CachedAttention args, const unsigned heads, const unsigned slices) {
  using Real = RealFor<Stored>;
  constexpr Real kHidden = -Limits<Real>::kInfinity;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const unsigned task = blockIdx.x / slices, row = task / heads;
  const int64_t kv_head = task % heads / unsigned(args.group);
  const int64_t first_item = int64_t{blockIdx.x % slices} * kSlice;
  const Stored* const query = static_cast<const Stored*>(args.query) + task * args.dim;
  const Stored* const keys = static_cast<const Stored*>(args.keys);
  const Stored* const values = static_cast<const Stored*>(args.values);

  const int64_t line = args.lines[row];
  const bool is_valid = line >= 0 && line < args.line_count &&
                        args.positions[row] < args.capacity && args.slots[row] < args.slot_count;
  const int64_t last = is_valid ? args.positions[row] : -1;
  Real top = kHidden, mass = is_valid ? 0 : Limits<Real>::kNan, sums[kLaneItems] = {};

  for (int64_t at = args.first_position(row) + warp * kTokens; at <= last; at += kWarps * kTokens) {
    // A hidden token reads slot 0, so that no load waits behind a branch. What it finds is dropped.
    bool is_seen[kTokens];
    int64_t entries[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int64_t slot = args.table[line * args.line_stride + smaller(at + t, last)];
      if (slot >= args.slot_count) mass = Limits<Real>::kNan;
      is_seen[t] = at + t <= last && slot >= 0 && slot < args.slot_count;
      entries[t] = (is_seen[t] ? slot : 0) * args.kv_heads + kv_head;
    }

    Real scores[kTokens] = {};
#pragma unroll 4
    for (int64_t k = lane; k < args.dim; k += kWarpSize) {
      const Real own = widen(query[k]);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        scores[t] = multiply_add(own, widen(keys[entries[t] * args.dim + k]), scores[t]);
      }
    }
    const Real old_origin = origin_of(top);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
#pragma unroll
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
        scores[t] += __shfl_xor_sync(0xffffffffu, scores[t], distance);
      }
      scores[t] = is_seen[t] ? scores[t] * Real(args.scale) : kHidden;
      top = raised_to(top, scores[t]);
    }

    const Real origin = origin_of(top), shrink = softmax_weight(old_origin - origin);
    mass *= shrink;
#pragma unroll
    for (int i = 0; i < kLaneItems; ++i) sums[i] *= shrink;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const Real weight = softmax_weight(scores[t] - origin);
      mass += weight;
#pragma unroll
      for (int i = 0; i < kLaneItems; ++i) {
        const int64_t item = smaller(first_item + i * kWarpSize + lane, args.value_dim - 1);
        const Real value = widen(values[entries[t] * args.value_dim + item]);
        sums[i] = multiply_add(weight, is_seen[t] ? value : 0, sums[i]);
      }
    }
  }

  WarpSums<Real>* const found = shared_memory<WarpSums<Real>>();
  if (lane == 0) found[warp].top = top, found[warp].mass = mass;
#pragma unroll
  for (int i = 0; i < kLaneItems; ++i) found[warp].values[i * kWarpSize + lane] = sums[i];
  __syncthreads();

  const int64_t item = first_item + threadIdx.x;
  if (threadIdx.x >= kSlice || item >= args.value_dim) return;
  for (int w = 0; w < kWarps; ++w) top = raised_to(top, found[w].top);
  Real total = 0, sum = 0;
  for (int w = 0; w < kWarps; ++w) {
    const Real weight = softmax_weight(found[w].top - origin_of(top));
    total = multiply_add(weight, found[w].mass, total);
    sum = multiply_add(weight, found[w].values[threadIdx.x], sum);
  }
  static_cast<Stored*>(args.output)[task * args.value_dim + item] =
      narrow<Stored>(total == 0 ? 0 : sum / total);
}

}  // namespace

template <>
Error run(const CachedAttention& args, void* stream) {
  return with_any_storage(args.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if (const Error error = launch(store_kernel<Stored>, args.rows, kThreads, 0, stream, args)) {
      return error;
    }
    const int64_t heads = args.kv_heads * args.group;
    const int64_t slices = ceil_div<int64_t>(args.value_dim, kSlice);
    return launch(attend_kernel<Stored>, args.rows * heads * slices, kThreads,
                  kWarps * sizeof(WarpSums<RealFor<Stored>>), stream, args, unsigned(heads),
                  unsigned(slices));
  });
}

}  // namespace fastexit::cuda
