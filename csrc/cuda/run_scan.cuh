// Cuts a scan over gates into tiles: in registers for short rows, a row to a thread in shared
// memory for medium ones, and otherwise staged.
#pragma once

#include "api/halt.h"
#include "cuda/block_sum.cuh"
#include "cuda/medium_tile.cuh"
#include "cuda/register_tile.cuh"
#include "cuda/staged_tile.cuh"
#include "math/fixed_rounds.h"

namespace fastexit::cuda {

using RegisterRounds = RoundCounts<2, 3, 4, 5, 6, 7, 8>;

// The sums over a block's rows of the first round of planes 0 and 1.
template <class Real>
struct BlockSums {
  Real first = 0, second = 0;

  // A thread reads what it wrote itself.
  template <class Tile>
  __device__ __forceinline__ void add(Tile& tile) {
    tile.each_lane([&](const auto& lane) {
      first += lane.get(0, 0);
      second += lane.get(1, 0);
    });
  }

  __device__ __forceinline__ void store(double* partial_sums, unsigned threads) const {
    Real sums[] = {first, second};
    block_sums(sums, threads);
    if (threadIdx.x != 0) return;
    Packed<double, 2>::of([&](int k) {
      return double{sums[k]};
    }).store(partial_sums + 2 * size_t{blockIdx.x});
  }
};

// One row of the lightest job keeps too few bytes in flight.
template <class Scan>
constexpr int kRowsAtOnce = Scan::kMayEndEarly ? 2 : 1;

// A block that sums its rows takes up to this many tiles, to spread the cost of its barriers.
template <class Scan>
int register_tiles_per_block(const Scan& op) {
  constexpr int64_t kMost = 8, kEnoughRows = 2048 * kTileThreads;
  return Scan::kSums ? int(smaller(kMost, ceil_div(op.gates.rows, kEnoughRows))) : 1;
}

template <class Scan, int kRounds, int kForm>
__global__ void __launch_bounds__(kTileThreads) register_kernel(Scan op, const int tiles) {
  using Tile = RegisterTile<kRounds, Scan::kFixedPlanes, kRowsAtOnce<Scan>>;
  op.fix(kRounds, kForm);
  const int count = Scan::kSums ? tiles : 1;
  int64_t row = int64_t{blockIdx.x} * (count * kRowsAtOnce<Scan> * kTileThreads) + threadIdx.x;
  BlockSums<float> sums;
#pragma unroll 1
  for (int k = 0; k < count && row < op.gates.rows; ++k, row += kRowsAtOnce<Scan> * kTileThreads) {
    Tile tile(row, op.gates.rows);
    scan_whole_rows(op, tile);
    if constexpr (Scan::kSums) sums.add(tile);
  }
  if constexpr (Scan::kSums) {
    if (op.partial_sums) sums.store(op.partial_sums, kTileThreads);
  }
}

// Shared memory admits few blocks anyway. Told so, ptxas keeps the constants in registers.
constexpr int kMediumBlocks = 12;

template <class Scan, int kForm>
__global__ void __launch_bounds__(kMediumRows, kMediumBlocks)
    medium_kernel(Scan op, const MediumShape shape) {
  if constexpr (kForm > 0) op.fix(op.rounds(), kForm);
  MediumTile tile(shape);
  scan_whole_rows(WindowlessScan<Scan>(op), tile);
  if constexpr (Scan::kSums) {
    if (!op.partial_sums) return;
    BlockSums<float> sums;
    sums.add(tile);
    sums.store(op.partial_sums, kMediumRows);
  }
}

// Without a floor on the blocks that share a multiprocessor, ptxas spills to fit more of them.
constexpr int kStagedBlocks = 4;

template <class Scan, bool kWholeRows>
__global__ void __launch_bounds__(kTileThreads, kStagedBlocks)
    staged_kernel(const Scan op, const TileShape shape) {
  StagedTile<typename Scan::Real> tile(shape, op.gates.rows);
  if constexpr (kWholeRows) {
    scan_whole_rows(op, tile);
  } else {
    scan_in_chunks(op, tile);
  }
  if constexpr (Scan::kSums) {
    if (!op.partial_sums) return;
    BlockSums<typename Scan::Real> sums;
    sums.add(tile);
    sums.store(op.partial_sums, kTileThreads);
  }
}

// A second copy of the scan is only worth its compile time for the common jobs.
template <class Scan>
constexpr bool kHasWholeRowKernel =
    std::is_same_v<typename Scan::Real, float> && !Scan::kSeldomUsed;

template <class Scan>
TileShape choose_shape(const Scan& op) {
  // Tiles shrink until there are this many, which is a few for each multiprocessor of a large card.
  constexpr int kEnoughBlocks = 512;
  const Gates& gates = op.gates;
  const bool rounds_first = gates.values.row_stride < gates.values.round_stride;

  // Sixteen cells a thread keep enough bytes in flight, if the padded planes fit. A lone plane gets
  // twice that, so that every thread has a whole row of up to 32 rounds.
  int cells = (op.planes == 1 ? 32 : 16) * kTileThreads;
  while (cells * 5 / 4 * op.planes * sizeof(typename Scan::Real) > kMaxSharedBytes) cells /= 2;

  int rows = kTileThreads;
  if (gates.rounds * rows <= cells) {
    while (kHasWholeRowKernel<Scan> && 2 * rows * gates.rounds <= cells &&
           gates.rows >= int64_t{2} * rows * kEnoughBlocks) {
      rows *= 2;
    }
  } else {
    // Fewer rows and longer chunks: when that makes a dense tile, when there are few rows, and when
    // the checkpoints would not fit.
    if (!rounds_first && gates.rounds * rows <= 2 * cells) rows /= 2;
    while (rows > kWarpSize && gates.rows < int64_t{rows} * kEnoughBlocks) rows /= 2;
    while (Scan::kReverse && ceil_div(gates.rounds, cells / rows) > kMaxCheckpoints) rows /= 2;
  }
  const int chunk = smaller(gates.rounds, cells / rows);
  if (rounds_first) {
    // The padding spreads over the banks an array that is laid out the other way.
    const int pitch = rows < kWarpSize ? rows : rows + 4;
    return {rows, chunk, 1, pitch, ceil_div(pitch * chunk, 4) * 4};
  }
  // An odd pitch puts a warp's rows in different banks. Rows that are not whole packs stay dense,
  // to be staged as one run, and at worst four share a bank.
  const int pitch = chunk + (chunk % 8 == 0);
  return {rows, chunk, pitch, 1, ceil_div(rows * pitch, 4) * 4};
}

template <class Scan>
int64_t count_blocks(const Scan& op) {
  if (choose_medium_shape(op)) return ceil_div<int64_t>(op.gates.rows, kMediumRows);
  const int rows = RegisterRounds::serve(op)
                       ? register_tiles_per_block(op) * kRowsAtOnce<Scan> * kTileThreads
                       : choose_shape(op).rows;
  return ceil_div<int64_t>(op.gates.rows, rows);
}

template <class Scan>
Error run_scan(const Scan& op, void* stream) {
  if (RegisterRounds::serve(op)) {
    Error error = nullptr;
    RegisterRounds::dispatch(op, [&](auto rounds, auto form) {
      error = launch(register_kernel<Scan, decltype(rounds)::value, decltype(form)::value>,
                     count_blocks(op), kTileThreads,
                     Scan::kSums ? 2 * sizeof(float) * kTileThreads / kWarpSize : 0, stream, op,
                     register_tiles_per_block(op));
    });
    return error;
  }
  if constexpr (kFixedForms<Scan> > 0) {
    if (const auto shape = choose_medium_shape(op)) {
      const auto kernel =
          op.form() ? medium_kernel<Scan, Scan::kLightForm> : medium_kernel<Scan, 0>;
      return launch(kernel, count_blocks(op), kMediumRows, shape->bytes(op.planes), stream, op,
                    *shape);
    }
  }
  const TileShape shape = choose_shape(op);
  auto kernel = staged_kernel<Scan, false>;
  if (shape.chunk_rounds == op.rounds()) kernel = staged_kernel<Scan, kHasWholeRowKernel<Scan>>;
  return launch(kernel, count_blocks(op), kTileThreads,
                sizeof(typename Scan::Real) * shape.plane_size * op.planes, stream, op, shape);
}

}  // namespace fastexit::cuda
