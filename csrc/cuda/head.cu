// Cross-entropy in place. A block takes a row, and reads it twice: for the softmax's denominator,
// and then to write the gradient. Blocks are large so that few rows are under way at once, and the
// second read can find them in the L2 cache.
#include "cuda/share.cuh"
#include "math/head.h"

namespace fastexit::cuda {
namespace {

constexpr int kMostThreads = 1024;

template <class Stored>
using RowShare = Share<Stored, 2>;

// Gives every thread the whole block's, merged in a fixed order.
template <class Real>
__device__ __forceinline__ Normalizer<Real> merge_block(Normalizer<Real> own) {
  using Part = Normalizer<Real>;
  const Member warp{0, 0, static_cast<int>(threadIdx.x % kWarpSize), kWarpSize, true};
  const auto merge = [](Part& part, const Part& other) { part.merge(other); };
  Part* const parts = shared_memory<Part>();
  warp.reduce(own, merge);
  if (warp.leads()) parts[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  own = warp.lane < static_cast<int>(blockDim.x / kWarpSize) ? parts[warp.lane] : Part{};
  warp.reduce(own, merge);
  return own;
}

template <class Stored>
__global__ void __launch_bounds__(kMostThreads) cross_entropy_kernel(const CrossEntropy args) {
  using Real = RealFor<Stored>;
  using Items = typename RowShare<Stored>::Items;
  const Member member{blockIdx.x, 0, static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x),
                      true};
  HeadRow<Stored> row(args, member.row);
  const Stored masked = narrow<Stored>(-Limits<Real>::kInfinity);

  Normalizer<Real> own;
  int stretches = 0;
#pragma unroll 1
  for (;; ++stretches) {
    const RowShare<Stored> share(member, stretches, args.vocabulary);
    if (share.left <= 0) break;
    const Items logits = share.load(row.logits, masked);
    Real top = own.top, sum = 0;
#pragma unroll
    for (int k = 0; k < RowShare<Stored>::kSize; ++k) top = raised_to(top, logits[k]);
    own.raise(top);
    const Real origin = origin_of(top);
#pragma unroll
    for (int k = 0; k < RowShare<Stored>::kSize; ++k) sum += softmax_weight(logits[k] - origin);
    own.mass += sum;
  }
  row.normalize(merge_block(own));
  if (member.leads()) static_cast<Real*>(args.losses)[member.row] = row.loss();
  if (!args.weights) return;

  // Backwards, since what was read last is the likeliest to be cached. A thread writes only what
  // it has itself just read, so the read-only loads are safe.
#pragma unroll 1
  while (stretches-- > 0) {
    const RowShare<Stored> share(member, stretches, args.vocabulary);
    Items gradient{};
    if (!row.is_unused()) {
      const Items logits = share.load(row.logits, masked);
      gradient = Items::of([&](int k) { return narrow<Stored>(row.gradient(logits[k])); });
    }
    share.store(row.logits, gradient);
  }
  __syncthreads();
  if (member.leads() && !row.is_unused()) row.write_target_gradient();
}

}  // namespace

template <>
Error run(const CrossEntropy& args, void* stream) {
  return with_any_storage(args.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    // A thread gets a few shares where it can, to earn back its part in the merge.
    constexpr int64_t kLogitsAWarp = 3 * kWarpSize * RowShare<Stored>::kSize;
    constexpr int64_t kMostWarps = kMostThreads / kWarpSize;
    const int warps = smaller(ceil_div(args.vocabulary, kLogitsAWarp), kMostWarps);
    return launch(cross_entropy_kernel<Stored>, args.rows, warps * kWarpSize,
                  warps * sizeof(Normalizer<RealFor<Stored>>), stream, args);
  });
}

}  // namespace fastexit::cuda
