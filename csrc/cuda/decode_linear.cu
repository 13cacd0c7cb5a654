// A matmul of a few rows in a half type, which should take as long as one read of the weight. A block
// takes 16 features, and its warps share out the width. Each lane loads its tensor core operands
// straight from memory, since a dot product may take its terms in any order. That order depends on
// the width alone, so a row gets the same bits in any batch.
#include "api/decode.h"
#include "cuda/overlap.cuh"
#include "cuda/packed.cuh"

namespace fastexit::cuda {
namespace {

// The shape of one mma instruction's result.
constexpr int kTileFeatures = 16, kTileRows = 8;
// Four lanes lie along a row of either operand, with a pack each.
constexpr int kQuad = 4, kItems = 8, kStepItems = kQuad * kItems;
// A warp has the loads of so many steps under way at once.
constexpr int kSteps = 4;

template <class Stored>
using Operand = Packed<Stored, kItems>;

// Quad g holds the weights of features g and g + 8, and input row g. Lane t of that quad gets the
// sums of these two features for rows 2t and 2t + 1. It takes words `word` and `word + 1`.
template <class Stored>
__device__ __forceinline__ void add_products(const Operand<Stored> (&weights)[2],
                                             const Operand<Stored>& input, int word,
                                             float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
#define FASTEXIT_MMA(type)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                      \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
      : "r"(weights[0].words[word]), "r"(weights[1].words[word]), "r"(weights[0].words[word + 1]), \
        "r"(weights[1].words[word + 1]), "r"(input.words[word]), "r"(input.words[word + 1]))
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    FASTEXIT_MMA("bf16");
  } else {
    FASTEXIT_MMA("f16");
  }
#undef FASTEXIT_MMA
#else
  const int lane = threadIdx.x % kWarpSize;
  const auto of_lane = [&](const Operand<Stored>& own, int source) {
    const uint64_t both = own.words[word] | uint64_t{own.words[word + 1]} << 32;
    return bit_cast<Packed<Stored, 4>>(__shfl_sync(0xffffffffu, both, source));
  };
  for (int t = 0; t < kQuad; ++t) {
    const int quad = lane / kQuad * kQuad, row = lane % kQuad * 2;
    const Packed<Stored, 4> w[] = {of_lane(weights[0], quad + t), of_lane(weights[1], quad + t)};
    const Packed<Stored, 4> x[] = {of_lane(input, row * kQuad + t),
                                   of_lane(input, (row + 1) * kQuad + t)};
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 4; ++k) sums[i] += w[i / 2][k] * x[i % 2][k];
    }
  }
#endif
}

template <class Stored, int kTiles>
__global__ void __launch_bounds__(512)
    linear_kernel(const DecodeLinear args, const unsigned prefetched_bytes, const int early) {
  const int kWarps = blockDim.x / kWarpSize, kThreads = blockDim.x;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int width = args.width, rows = args.rows, quad = lane / kQuad;
  const int64_t first_feature = int64_t{blockIdx.x} * kTileFeatures;
  // Past the end, a lane repeats the last feature or row, and its sums are dropped.
  const auto weight_row = [&](int k) {
    return static_cast<const Stored*>(args.weight) +
           smaller(first_feature + k, args.features - 1) * width;
  };
  if (threadIdx.x < kTileFeatures && prefetched_bytes) prefetch(weight_row(threadIdx.x), prefetched_bytes);
  if (early == 1) let_the_next_kernel_start();
  wait_for_earlier_kernels();
  // Any sooner, and the weights of several matmuls would push each other out of the cache.
  if (early == 0) let_the_next_kernel_start();

  const Stored* const weight_rows[] = {weight_row(quad), weight_row(quad + kTileFeatures / 2)};
  float sums[kTiles][4] = {};
  for (int at = warp * kSteps * kStepItems; at < width; at += kWarps * kSteps * kStepItems) {
    Operand<Stored> weights[kSteps][2] = {}, inputs[kSteps][kTiles] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int item = at + step * kStepItems + lane % kQuad * kItems;
      if (item >= width) continue;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        weights[step][k] = Operand<Stored>::template load<Caching::kOnce>(weight_rows[k] + item);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int64_t row = smaller(tile * kTileRows + quad, rows - 1);
        inputs[step][tile] = Operand<Stored>::template load<Caching::kUsual>(
            static_cast<const Stored*>(args.input) + row * width + item);
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        add_products(weights[step], inputs[step][tile], 0, sums[tile]);
        add_products(weights[step], inputs[step][tile], 2, sums[tile]);
      }
    }
  }
  if (early == 2) let_the_next_kernel_start();

  constexpr int kResults = kTiles * kTileRows * kTileFeatures;
  float* const found = shared_memory<float>();  // [warps, rows, features]
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = tile * kTileRows + lane % kQuad * 2 + i % 2;
      found[warp * kResults + row * kTileFeatures + quad + i / 2 * kTileFeatures / 2] =
          sums[tile][i];
    }
  }
  __syncthreads();

  for (int result = threadIdx.x; result < rows * kTileFeatures; result += kThreads) {
    const int64_t feature = first_feature + result % kTileFeatures;
    if (feature >= args.features) continue;
    float sum = args.bias ? widen(static_cast<const Stored*>(args.bias)[feature]) : 0;
#pragma unroll 8
    for (int w = 0; w < kWarps; ++w) sum += found[w * kResults + result];
    static_cast<Stored*>(args.output)[result / kTileFeatures * args.features + feature] =
        narrow<Stored>(sum);
  }
}

template <class Stored, int kTiles = 1>
Error launch_linear(const DecodeLinear& args, void* stream) {
  if constexpr (kTiles * kTileRows < DecodeLinear::kMostCudaRows) {
    if (args.rows > kTiles * kTileRows) return launch_linear<Stored, 2 * kTiles>(args, stream);
  }
  // Half of an H100's L2 cache.
  const int64_t kMostPrefetchedBytes = int64_t(knob("K_MB", 24)) << 20;
  const int kWarps = knob("K_WARPS", 8), kThreads = kWarps * kWarpSize;
  const int64_t share = kMostPrefetchedBytes / args.features / 128 * 128;
  return launch_overlapped(linear_kernel<Stored, kTiles>,
                           ceil_div<int64_t>(args.features, kTileFeatures), kThreads,
                           kWarps * kTiles * kTileRows * kTileFeatures * sizeof(float), stream, args,
                           unsigned(smaller<int64_t>(args.width * sizeof(Stored), share)), knob("K_EARLY", 0));
}

}  // namespace

template <>
Error run(const DecodeLinear& args, void* stream) {
  return args.dtype == Dtype::kBFloat16 ? launch_linear<BFloat16>(args, stream)
                                        : launch_linear<Float16>(args, stream);
}

}  // namespace fastexit::cuda
