// Attention over the paged cache. One launch stores the new keys and values. In the next, a block
// takes one head of one row: its half warps share out the tokens, each with an online softmax of its
// own, and their lanes lie along a key. The order of the sums depends on the row alone.
//
// Raising would take a sync with the host, so an index out of range makes its row NaN.
#include "api/decode.h"
#include "cuda/overlap.cuh"
#include "cuda/packed.cuh"
#include "math/signals_readout.h"

namespace fastexit::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kTeamLanes = kWarpSize / 2;
// A lane sums this many items of the output. A wider head takes several blocks.
constexpr int kLaneItems = 8, kSlice = kLaneItems * kTeamLanes;

// A thread takes an item of a key, and of a value.
template <class Stored>
__global__ void __launch_bounds__(kThreads)
    store_kernel(const CachedAttention args, const unsigned blocks_a_row) {
  let_the_next_kernel_start();
  wait_for_earlier_kernels();
  const int64_t row = blockIdx.x / blocks_a_row, slot = args.slots[row];
  const int64_t item = blockIdx.x % blocks_a_row * kThreads + threadIdx.x;
  const int64_t key_size = args.kv_heads * args.dim, value_size = args.kv_heads * args.value_dim;
  const auto read = [&](const void* from, int64_t size) {
    return static_cast<const Stored*>(from)[row * size + smaller(item, size - 1)];
  };
  const Stored key = read(args.key, key_size), value = read(args.value, value_size);
  if (slot < 0 || slot >= args.slot_count) return;
  if (item < key_size) static_cast<Stored*>(args.keys)[slot * key_size + item] = key;
  if (item < value_size) static_cast<Stored*>(args.values)[slot * value_size + item] = value;
}

// A lane's items of a head, from `item` on. They are zeros past its end, or if it is not wanted.
template <bool kIsPacked, class Stored>
__device__ __forceinline__ Packed<Stored, kLaneItems> read_items(const Stored* head, int64_t item,
                                                                 int64_t size, bool is_wanted) {
  using Items = Packed<Stored, kLaneItems>;
  if constexpr (kIsPacked) {
    return is_wanted && item < size ? Items::template load<Caching::kUsual>(head + item) : Items{};
  } else {
    return Items::of([&](int k) { return is_wanted && item + k < size ? head[item + k] : Stored{}; });
  }
}

template <class Real>
struct WarpSums {
  Real top, mass, values[kSlice];
};

template <class Stored, bool kIsPacked>
__global__ void __launch_bounds__(kThreads)
    attend_kernel(const CachedAttention args, const unsigned heads, const unsigned slices) {
  using Real = RealFor<Stored>;
  constexpr Real kHidden = -Limits<Real>::kInfinity;
  // A half warp has the keys and values of this many tokens under way at once.
  constexpr int kTokens = kIsPacked ? 16 / sizeof(Stored) : 1, kStride = 2 * kWarps * kTokens;
  let_the_next_kernel_start();
  wait_for_earlier_kernels();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int team = lane / kTeamLanes, lane_item = lane % kTeamLanes * kLaneItems;
  const unsigned task = blockIdx.x / slices, row = task / heads;
  const int64_t kv_head = task % heads / unsigned(args.group);
  const int64_t first_item = int64_t{blockIdx.x % slices} * kSlice;
  const Stored* const query = static_cast<const Stored*>(args.query) + task * args.dim;
  const Stored* const keys = static_cast<const Stored*>(args.keys) + kv_head * args.dim;
  const Stored* const values = static_cast<const Stored*>(args.values) + kv_head * args.value_dim;

  const int64_t line = args.lines[row];
  const bool is_valid = line >= 0 && line < args.line_count &&
                        args.positions[row] < args.capacity && args.slots[row] < args.slot_count;
  const int64_t last = is_valid ? args.positions[row] : -1;
  Real top = kHidden, mass = is_valid ? 0 : Limits<Real>::kNan, sums[kLaneItems] = {};

  // The table is read a turn ahead, so that the keys never wait for it.
  int32_t next_slots[kTokens];
  const auto look_up = [&](int64_t at) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int64_t position = at + team * kTokens + t;
      next_slots[t] = position <= last ? args.table[line * args.line_stride + position] : -1;
    }
  };
  int64_t at = args.first_position(row) + 2 * warp * kTokens;
  for (look_up(at); at <= last; at += kStride) {
    bool is_seen[kTokens];
    int32_t slots[kTokens];
    Packed<Stored, kLaneItems> read_values[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      slots[t] = next_slots[t];
      if (slots[t] >= args.slot_count) mass = Limits<Real>::kNan;
      is_seen[t] = slots[t] >= 0 && slots[t] < args.slot_count;
      read_values[t] = read_items<kIsPacked>(values + slots[t] * (args.kv_heads * args.value_dim),
                                             first_item + lane_item, args.value_dim, is_seen[t]);
    }
    look_up(at + kStride);

    Real scores[kTokens] = {};
#pragma unroll 1
    for (int64_t item = lane_item; item < args.dim; item += kSlice) {
      const auto own = read_items<kIsPacked>(query, item, args.dim, true);
      Packed<Stored, kLaneItems> read_keys[kTokens];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        read_keys[t] = read_items<kIsPacked>(keys + slots[t] * (args.kv_heads * args.dim), item,
                                             args.dim, is_seen[t]);
      }
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
#pragma unroll
        for (int k = 0; k < kLaneItems; ++k) {
          scores[t] = multiply_add(own[k], read_keys[t][k], scores[t]);
        }
      }
    }
    const Real old_origin = origin_of(top);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
#pragma unroll
      for (int distance = kTeamLanes / 2; distance > 0; distance /= 2) {
        scores[t] += __shfl_xor_sync(0xffffffffu, scores[t], distance);
      }
      scores[t] = is_seen[t] ? scores[t] * Real(args.scale) : kHidden;
      top = raised_to(top, scores[t]);
    }

    const Real origin = origin_of(top), shrink = softmax_weight(old_origin - origin);
    mass *= shrink;
#pragma unroll
    for (int k = 0; k < kLaneItems; ++k) sums[k] *= shrink;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const Real weight = softmax_weight(scores[t] - origin);
      mass += weight;
#pragma unroll
      for (int k = 0; k < kLaneItems; ++k) {
        sums[k] = multiply_add(weight, read_values[t][k], sums[k]);
      }
    }
  }

  // Each warp joins its halves. Its weights are then measured from `warp_top`.
  const Real warp_top = raised_to(top, __shfl_xor_sync(0xffffffffu, top, kTeamLanes));
  const Real share = softmax_weight(top - origin_of(warp_top));
  const auto joined = [&](Real own) {
    return own * share + __shfl_xor_sync(0xffffffffu, own * share, kTeamLanes);
  };
  WarpSums<Real>* const found = shared_memory<WarpSums<Real>>();
  mass = joined(mass);
  if (lane == 0) found[warp].top = warp_top, found[warp].mass = mass;
#pragma unroll
  for (int k = 0; k < kLaneItems; ++k) {
    const Real sum = joined(sums[k]);
    if (team == 0) found[warp].values[lane_item + k] = sum;
  }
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
    const int64_t blocks_a_row =
        ceil_div<int64_t>(args.kv_heads * larger(args.dim, args.value_dim), kThreads);
    if (const Error error = launch_overlapped(store_kernel<Stored>, args.rows * blocks_a_row,
                                              kThreads, 0, stream, args, unsigned(blocks_a_row))) {
      return error;
    }
    const int64_t heads = args.kv_heads * args.group;
    const int64_t slices = ceil_div<int64_t>(args.value_dim, kSlice);
    const bool is_packed = args.dim % kLaneItems == 0 && args.value_dim % kLaneItems == 0 &&
                           are_aligned({args.query, args.keys, args.values});
    return launch_overlapped(is_packed ? attend_kernel<Stored, true> : attend_kernel<Stored, false>,
                             args.rows * heads * slices, kThreads,
                             kWarps * sizeof(WarpSums<RealFor<Stored>>), stream, args,
                             unsigned(heads), unsigned(slices));
  });
}

}  // namespace fastexit::cuda
