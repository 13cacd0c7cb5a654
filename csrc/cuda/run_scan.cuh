// Cuts a scan over gates into tiles, one a block.
#pragma once

#include "api/halt.h"
#include "cuda/tile.cuh"

namespace fastexit::cuda {

template <class Scan, bool kWholeRows>
__global__ void __launch_bounds__(kTileThreads) scan_kernel(const Scan op, const TileShape shape) {
  Tile<typename Scan::Real> tile(shape, op.gates.rows);
  if constexpr (kWholeRows) {
    scan_whole_rows(op, tile);
  } else {
    scan_in_chunks(op, tile);
  }
  if constexpr (Scan::kSums) {
    if (op.partial_sums) tile.store_sums(op.partial_sums + int64_t{2} * blockIdx.x);
  }
}

template <class Scan>
TileShape choose_shape(const Scan& op) {
  // Tiles shrink until there are this many, which is a few for each multiprocessor of a large card.
  constexpr int kEnoughBlocks = 512;
  const Gates& gates = op.gates;
  const bool rounds_first = gates.values.row_stride < gates.values.round_stride;

  // Sixteen cells a thread keep enough bytes in flight, if the planes fit.
  int cells = 16 * kTileThreads;
  while (skew(cells) * op.planes * sizeof(typename Scan::Real) > kMaxSharedBytes) cells /= 2;

  int rows = kTileThreads;
  if (gates.rounds * rows <= cells) {
    while (2 * rows * gates.rounds <= cells && gates.rows >= int64_t{2} * rows * kEnoughBlocks) {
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
  return {rows, chunk, rounds_first ? 1 : chunk, rounds_first ? rows : 1,
          static_cast<int>(skew(rows * chunk))};
}

template <class Scan>
Error run_scan(const Scan& op, void* stream) {
  const TileShape shape = choose_shape(op);
  return launch(
      shape.chunk_rounds == op.rounds() ? scan_kernel<Scan, true> : scan_kernel<Scan, false>,
      ceil_div<int64_t>(op.gates.rows, shape.rows), kTileThreads,
      sizeof(typename Scan::Real) * shape.plane_size * op.planes, stream, op, shape);
}

}  // namespace fastexit::cuda
