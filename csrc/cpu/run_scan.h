// Cuts a scan over gates into tiles, and shares them among threads.
#pragma once

#include "api/halt.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace fastexit::cpu {
namespace {

// Four vectors spill some registers, but that costs less than waiting on one chain of instructions.
// float64 is for checking, and is kept quick to compile.
template <class Scan, class Real = typename Scan::Real>
using LaneFor = Lane<Bundle<
    Real, !kIsSingle<Real> ? 1 : (kIsa == Isa::kBaseline ? 2 : 4) / (Scan::kSeldomUsed ? 2 : 1)>>;

// Planes stay within the L1 cache where they can. Rounds-first gates get short chunks of many rows,
// so that each round is a long run in memory; rounds-last gates get whole rows for the same reason,
// unless short chunks let the scan end early.
template <class Scan>
TileShape choose_shape(const Gates& gates) {
  using V = typename LaneFor<Scan>::Value;
  const bool rounds_first = gates.values.row_stride == 1 && gates.rows >= V::kWidth;
  const int chunk = smaller(gates.rounds, rounds_first ? 8 : Scan::kMayEndEarly ? 64 : 256);
  const int plane_bytes = rounds_first ? 8192 : 4096;
  const int fitting = larger(plane_bytes / int{sizeof(V)} / chunk, 1);
  const int64_t needed = ceil_div<int64_t>(gates.rows, V::kWidth);
  return {static_cast<int>(smaller<int64_t>(smaller(fitting, kMaxTileLanes), needed)) * V::kWidth,
          chunk};
}

template <class Scan>
Status scan_tiles(const Scan& shared, TileShape shape, int64_t begin, int64_t end) {
  using ScanTile = Tile<LaneFor<Scan>>;
  const Scan op = shared;  // No store can alias a local copy, so its members stay in registers.
  const int chunks = ceil_div(op.rounds(), shape.chunk_rounds);
  size_t bytes = ScanTile::scratch_bytes(shape, op.planes);
  if constexpr (Scan::kReverse) {
    using State = typename Scan::template State<typename ScanTile::Value>;
    bytes += sizeof(State::prefix) * (chunks - 1) * (shape.rows / ScanTile::kWidth);
  }
  const Scratch scratch(bytes);
  if (!scratch.data) return Status::kOutOfMemory;

  ScanTile tile(shape, op.rounds(), op.planes, Scan::kReverse, scratch.data);
  for (int64_t k = begin; k < end; ++k) {
    tile.move_to(k * shape.rows, op.gates.rows);
    // A second copy of the scan is only worth its compile time for the common jobs.
    if constexpr (kIsSingle<typename Scan::Real> && !Scan::kSeldomUsed) {
      chunks == 1 ? scan_whole_rows(op, tile) : scan_in_chunks(op, tile);
    } else {
      scan_in_chunks(op, tile);
    }
    if constexpr (Scan::kSums) {
      if (op.partial_sums) tile.store_sums(op.partial_sums + 2 * k);
    }
  }
  return tile.saw_bad_value() ? Status::kBadValue : Status::kOk;
}

template <class Scan>
Status run_scan(const Scan& op, int threads) {
  constexpr int64_t kGatesWorthAThread = 8192;
  const TileShape shape = choose_shape<Scan>(op.gates);
  return parallel_ranges(
      ceil_div<int64_t>(op.gates.rows, shape.rows),
      useful_threads(threads, op.gates.rows * op.rounds(), kGatesWorthAThread),
      [&](int64_t begin, int64_t end) { return scan_tiles(op, shape, begin, end); });
}

}  // namespace
}  // namespace fastexit::cpu
