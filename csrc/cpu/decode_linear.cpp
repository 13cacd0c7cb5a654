// A product with few rows is bound by the read of its weight, if the arithmetic overlaps that read.
// So one block of features is multiplied while the next is prefetched. An output's terms are added
// in an order that depends on nothing but the width.
#include <algorithm>

#include "api/decode.h"
#include "cpu/parallel.h"
#include "cpu/row_vectors.h"

namespace fastexit::cpu {
namespace {

// The sums of a tile fill three quarters of the registers.
constexpr int kTileRows = 4;
constexpr int kTileFeatures = kIsa == Isa::kAvx512 ? 6 : 3;
// A block's weights for this many columns stay in the first-level cache while all rows pass them.
// The wider tile gains more from fewer, longer loops, though its strip then spills to the second.
constexpr int64_t kStripColumns = kIsa == Isa::kAvx512 ? 2048 : 512;

template <class Stored>
struct Product {
  using Real = RealFor<Stored>;
  using V = Vector<Real>;
  using Sums = V[kTileRows][kTileFeatures];
  using Block = const Stored* [kTileFeatures];
  static constexpr int kStep = kLanes<Real>;

  const DecodeLinear args;
  const int64_t tiles = ceil_div<int64_t>(args.rows, kTileRows);
  const int64_t steps = ceil_div<int64_t>(args.width, kStep);

  // As [tile, step, row of the tile], so that a tile reads one stream.
  void pack(V* packed) const {
    for (int64_t row = 0; row < args.rows; ++row) {
      const Stored* from = static_cast<const Stored*>(args.input) + row * args.width;
      V* to = packed + row / kTileRows * steps * kTileRows + row % kTileRows;
      each_stretch<Real, 1>(0, args.width, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
        to[stretch.start / kStep * kTileRows] = stretch.load(from);
      });
    }
  }

  // Each tile prefetches its own share of the strip in the next block, which evens out the reads.
  template <int kRows>
  __attribute__((noinline)) void add_strip(const V* input, const Block& block, int64_t begin,
                                           int64_t end, int64_t tile, Sums& kept) const {
    V sums[kRows][kTileFeatures];
#pragma GCC unroll 24
    for (int k = 0; k < kRows * kTileFeatures; ++k) {
      const int r = k / kTileFeatures, f = k % kTileFeatures;
      sums[r][f] = begin ? kept[r][f] : V(Real(0));
    }
    const auto add = [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
      V weights[kTileFeatures];
#pragma GCC unroll 6
      for (int f = 0; f < kTileFeatures; ++f) weights[f] = stretch.load(block[f]);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const V x = input[r];
#pragma GCC unroll 6
        for (int f = 0; f < kTileFeatures; ++f)
          sums[r][f] = multiply_add(x, weights[f], sums[r][f]);
      }
      input += kTileRows;
    };
    const int64_t share = ceil_div<int64_t>(kStep * sizeof(Stored), tiles);
    int64_t ahead = (kTileFeatures * args.width + begin) * sizeof(Stored) +
                    tile * (end - begin) * sizeof(Stored) / tiles;
    for (int64_t at = begin; at + kStep <= end; at += kStep, ahead += share) {
#pragma GCC unroll 6
      for (int f = 0; f < kTileFeatures; ++f) {
        const uintptr_t address = reinterpret_cast<uintptr_t>(block[f]) + ahead;
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      }
      add(Whole<V>{at});
    }
    if (const int rest = end % kStep) add(Remainder<Real>{end - rest, rest});
#pragma GCC unroll 24
    for (int k = 0; k < kRows * kTileFeatures; ++k) {
      const int r = k / kTileFeatures, f = k % kTileFeatures;
      kept[r][f] = sums[r][f];
    }
  }

  void multiply_block(const V* packed, int64_t first, Sums* sums) const {
    const int64_t count = std::min<int64_t>(kTileFeatures, args.features - first);
    Block block;  // A short one repeats its last feature.
    for (int64_t f = 0; f < kTileFeatures; ++f) {
      block[f] =
          static_cast<const Stored*>(args.weight) + (first + std::min(f, count - 1)) * args.width;
    }
    for (int64_t begin = 0; begin < args.width; begin += kStripColumns) {
      const int64_t end = std::min(begin + kStripColumns, args.width);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const V* input = packed + (tile * steps + begin / kStep) * kTileRows;
        switch (args.rows - tile * kTileRows) {
          case 1:
            add_strip<1>(input, block, begin, end, tile, sums[tile]);
            break;
          case 2:
            add_strip<2>(input, block, begin, end, tile, sums[tile]);
            break;
          case 3:
            add_strip<3>(input, block, begin, end, tile, sums[tile]);
            break;
          default:
            add_strip<4>(input, block, begin, end, tile, sums[tile]);
        }
      }
    }
    for (int64_t row = 0; row < args.rows; ++row) {
      Stored* to = static_cast<Stored*>(args.output) + row * args.features + first;
      for (int f = 0; f < count; ++f) {
        to[f] = narrow<Stored>(sum_of_lanes(sums[row / kTileRows][row % kTileRows][f]));
      }
    }
  }

  Status run(int threads) const {
    const Scratch packed(tiles * steps * kTileRows * sizeof(V));
    if (!packed.data) return Status::kOutOfMemory;
    pack(static_cast<V*>(packed.data));
    constexpr int64_t kWeightsWorthAThread = 32768;
    const auto multiply = [&](int64_t begin, int64_t end) {
      const Scratch sums(tiles * sizeof(Sums));
      if (!sums.data) return Status::kOutOfMemory;
      for (int64_t block = begin; block < end; ++block) {
        multiply_block(static_cast<const V*>(packed.data), block * kTileFeatures,
                       static_cast<Sums*>(sums.data));
      }
      return Status::kOk;
    };
    return parallel_ranges(ceil_div<int64_t>(args.features, kTileFeatures),
                           useful_threads(threads, args.elements(), kWeightsWorthAThread),
                           multiply);
  }
};

}  // namespace

template <>
Status run<kIsa>(const DecodeLinear& args, int threads) {
  return with_any_storage(
      args.dtype, [&](auto stored) { return Product<decltype(stored)>{args}.run(threads); });
}

}  // namespace fastexit::cpu
