// A matmul with few rows is bound by the read of its weight, if the arithmetic overlaps that read.
// Threads take panels of features. A tile of rows meets one feature from each of a few equal parts
// of the panel, since memory serves several long streams faster than one.
//
// With one tile, each feature is read from end to end. With more, the panel stays in the
// second-level cache while the next is prefetched, and a strip of the tile stays in the first while
// the panel passes it. An output's terms are added in an order that depends on the width alone.
#include <algorithm>
#include <atomic>

#include "api/decode.h"
#include "cpu/decode_sums.h"
#include "cpu/decode_terms.h"
#include "cpu/parallel.h"

namespace fastexit::cpu {
namespace {

constexpr int kTileRows = 4;
// The operands of one row in a strip. Those of a tile take 32 KiB at most.
constexpr int64_t kStripTerms = std::min(32768 / kTileRows / kVectorBytes, kMostIntegerTerms);
constexpr int64_t kPanelBytes = 131072;
constexpr int64_t kMostPanelFeatures = 192;
// Further ahead is slower: the processor's own prefetcher then stops helping.
constexpr uintptr_t kNearBytes = 384;
// Rows are packed so many at a time, which bounds the scratch memory.
constexpr int64_t kChunkRows = 128;

struct Panel {
  int64_t first, count;
};

// The streams that are prefetched lie `gap` bytes apart, and move by `step` with each line used.
struct Prefetch {
  uintptr_t address, gap, step;
};

template <class Stored, class Terms>
struct Matmul {
  using Weight = typename Terms::Weight;
  using Operand = typename Terms::Operand;
  using Real = typename Terms::Real;
  using V = Vector<Real>;
  static constexpr int kFeatures = kIsa == Isa::kAvx512 ? 6 : 3;  // 3/4 of the registers hold sums.
  static constexpr int kParts = Terms::kParts, kColumns = Terms::kColumns;
  static constexpr int64_t kStripLines = kStripTerms / kParts;
  using Block = const Weight* [kFeatures];
  using Sums = V[kTileRows][kMostPanelFeatures];

  const DecodeLinear args;
  Operand* const
      packed;  // As [tile, line, part, row of the tile], so that a tile reads one stream.
  const int64_t tiles = ceil_div<int64_t>(args.rows, kTileRows);
  const int64_t lines = ceil_div<int64_t>(args.width, kColumns);
  Real factors[kChunkRows];

  const Weight* weights_of(int64_t feature) const {
    return static_cast<const Weight*>(args.weight) + feature * args.width;
  }

  Operand* input_of(int64_t tile, int64_t line) const {
    return packed + (tile * lines + line) * kParts * kTileRows;
  }

  template <int kRows>
  static __attribute__((noinline)) void add_strip(const Operand* input, const Block& block,
                                                  int64_t length, Prefetch& prefetch, V* kept,
                                                  int64_t spacing) {
    Operand sums[kRows][kFeatures];
#pragma GCC unroll 24
    for (int k = 0; k < kRows * kFeatures; ++k) sums[k / kFeatures][k % kFeatures] = Terms::zero();
    Block from;
    std::copy_n(block, kFeatures, from);
    auto [ahead, gap, step] = prefetch;
    for (int64_t at = 0; at < length * kColumns; at += kColumns, ahead += step) {
#pragma GCC unroll 6
      for (int f = 0; f < kFeatures; ++f)
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + f * gap));
#pragma GCC unroll 8
      for (int part = 0; part < kParts; ++part, input += kTileRows) {
        Operand weights[kFeatures];
#pragma GCC unroll 6
        for (int f = 0; f < kFeatures; ++f) weights[f] = Terms::load(from[f] + at, part);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const Operand x = input[r];
#pragma GCC unroll 6
          for (int f = 0; f < kFeatures; ++f) sums[r][f] = Terms::add(x, weights[f], sums[r][f]);
          asm("" ::: "memory");  // No register is free to keep what was loaded, or to load early.
        }
      }
    }
    prefetch.address = ahead;
#pragma GCC unroll 24
    for (int k = 0; k < kRows * kFeatures; ++k) {
      V& sum = kept[k / kFeatures * kMostPanelFeatures + k % kFeatures * spacing];
      sum = sum + Terms::total(sums[k / kFeatures][k % kFeatures]);
    }
  }

  template <int kRows>
  void multiply_tile(int64_t tile, Panel panel, Prefetch& prefetch) const {
    const int64_t blocks = ceil_div<int64_t>(panel.count, kFeatures), whole = args.width / kColumns;
    Sums sums;
    for (int r = 0; r < kRows; ++r) {
      std::fill_n(sums[r], ceil_div<int64_t>(blocks * kFeatures, V::kWidth) * V::kWidth, Real(0));
    }
    const int64_t together = tiles == 1 ? 1 : blocks;
    for (int64_t first = 0; first < blocks; first += together) {
      for (int64_t line = 0, length; line < lines; line += length) {
        length = line < whole ? std::min(kStripLines, whole - line) : 1;
        for (int64_t number = first; number < first + together; ++number) {
          Block block;  // A short panel repeats its last feature.
          Weight rests[kFeatures][kColumns];
          for (int f = 0; f < kFeatures; ++f) {
            const int64_t feature = panel.first + std::min(number + f * blocks, panel.count - 1);
            block[f] = weights_of(feature) + line * kColumns;
            if (line < whole) continue;
            std::fill_n(rests[f], kColumns, Weight{});
            std::copy_n(block[f], args.width % kColumns, rests[f]);
            block[f] = rests[f];
          }
          add_strip<kRows>(input_of(tile, line), block, length, prefetch, sums[0] + number, blocks);
        }
      }
      if (tiles == 1) prefetch.address -= (lines * kColumns - args.width) * sizeof(Weight);
    }
    for (int r = 0; r < kRows; ++r) store(tile * kTileRows + r, panel, sums[r]);
  }

  void store(int64_t row, Panel panel, const V* sums) const {
    const auto [first, count] = panel;
    Real totals[kMostPanelFeatures];
    for (int64_t f = 0; f < count; f += V::kWidth) sums_of_lanes(sums + f).store(totals + f);
    if (args.scales) {
      for (int64_t f = 0; f < count; ++f) totals[f] *= args.scales[first + f] * factors[row];
    }
    if (const Stored* bias = static_cast<const Stored*>(args.bias)) {
      for (int64_t f = 0; f < count; ++f) totals[f] += widen(bias[first + f]);
    }
    narrow_run(totals, static_cast<Stored*>(args.output) + row * args.features + first, 1, count);
  }

  void multiply_panel(Panel panel, Panel fetched, uintptr_t bytes_ahead) const {
    Prefetch prefetch{reinterpret_cast<uintptr_t>(weights_of(fetched.first)) + bytes_ahead,
                      ceil_div<uintptr_t>(fetched.count, kFeatures) * args.width * sizeof(Weight),
                      ceil_div<uintptr_t>(kLineBytes, tiles)};
    for (int64_t tile = 0; tile < tiles; ++tile) {
      switch (args.rows - tile * kTileRows) {
        case 1:
          multiply_tile<1>(tile, panel, prefetch);
          break;
        case 2:
          multiply_tile<2>(tile, panel, prefetch);
          break;
        case 3:
          multiply_tile<3>(tile, panel, prefetch);
          break;
        default:
          multiply_tile<4>(tile, panel, prefetch);
      }
    }
  }

  // Panels shrink towards the end, so that the threads finish together. The last is empty.
  Panel claim(std::atomic<int64_t>& claimed, int threads) const {
    const int64_t fit = tiles == 1 ? kMostPanelFeatures : kPanelBytes / (lines * kLineBytes);
    Panel panel{claimed, 0};
    do {
      const int64_t rest = args.features - panel.first;
      const int64_t wanted =
          std::min({std::max<int64_t>(rest / (2 * threads), 12), fit, kMostPanelFeatures});
      panel.count = std::min(std::max<int64_t>(wanted / kFeatures, 1) * kFeatures, rest);
    } while (!claimed.compare_exchange_weak(panel.first, panel.first + panel.count));
    return panel;
  }

  void run(int threads) {
    constexpr int64_t kWorthAThread = 32768;
    const auto pack = [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const Stored* from = static_cast<const Stored*>(args.input) + row * args.width;
        Operand* to = input_of(row / kTileRows, 0) + row % kTileRows;
        factors[row] = Terms::pack(from, args.width, to, kTileRows);
      }
      return Status::kOk;
    };
    parallel_ranges(args.rows, useful_threads(threads, args.rows * args.width, kWorthAThread),
                    pack);
    threads = useful_threads(threads, tiles * args.width * args.features, kWorthAThread);
    std::atomic<int64_t> claimed{0};
    parallel_ranges(threads, threads, [&](int64_t, int64_t) {
      for (Panel panel = claim(claimed, threads), next; panel.count; panel = next) {
        if (tiles == 1) multiply_panel(panel, panel, kNearBytes);
        next = claim(claimed, threads);
        if (tiles > 1) multiply_panel(panel, next.count ? next : panel, 0);
      }
      return Status::kOk;
    });
  }
};

template <class Stored, class Terms>
Status multiply(const DecodeLinear& args, int threads) {
  using Operand = typename Terms::Operand;
  const int64_t tiles = ceil_div<int64_t>(std::min(args.rows, kChunkRows), kTileRows);
  const Scratch packed(tiles * kTileRows * ceil_div<int64_t>(args.width, Terms::kColumns) *
                       Terms::kParts * sizeof(Operand));
  if (!packed.data) return Status::kOutOfMemory;
  for (int64_t row = 0; row < args.rows; row += kChunkRows) {
    DecodeLinear chunk = args;
    chunk.input = static_cast<const Stored*>(args.input) + row * args.width;
    chunk.output = static_cast<Stored*>(args.output) + row * args.features;
    chunk.rows = std::min(kChunkRows, args.rows - row);
    Matmul<Stored, Terms>{chunk, static_cast<Operand*>(packed.data)}.run(threads);
  }
  return Status::kOk;
}

}  // namespace

template <>
Status run<kIsa>(const DecodeLinear& args, int threads) {
  return with_any_storage(args.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if (!args.scales) return multiply<Stored, FloatTerms<Stored>>(args, threads);
    if constexpr (std::is_same_v<Stored, double>) {
      return Status::kBadValue;
    } else {
      return multiply<Stored, IntegerTerms<Stored>>(args, threads);
    }
  });
}

}  // namespace fastexit::cpu
