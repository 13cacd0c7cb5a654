// Cuts a scan over gates into tiles, and shares them among threads.
#pragma once

#include "api/halt.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace fastexit::cpu {
namespace {

inline int knob(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}

template <class Real>
TileShape choose_shape(const Gates& gates) {
  constexpr int kWidth = kLanes<Real>;
  const bool rounds_first = gates.values.row_stride == 1 && gates.rows >= kWidth;
  const int chunk = smaller(gates.rounds, rounds_first ? knob("FC", 8) : knob("LC", 256));
  const int plane_bytes = rounds_first ? knob("FB", 8192) : knob("LB", 4096);
  const int64_t vectors =
      smaller<int64_t>(smaller(larger(plane_bytes / kVectorBytes / chunk, 1), kMaxTileVectors),
                       ceil_div<int64_t>(gates.rows, kWidth));
  return {static_cast<int>(vectors) * kWidth, chunk};
}

template <class Scan, class Real = typename Scan::Real>
Status scan_tiles(const Scan& shared, TileShape shape, int64_t begin, int64_t end) {
  const Scan op = shared;  // No store can alias a local copy, so its members stay in registers.
  const int chunks = ceil_div(op.rounds(), shape.chunk_rounds);
  size_t bytes = Tile<Real>::scratch_bytes(shape, op.planes);
  if constexpr (Scan::kReverse) {
    using State = typename Scan::template State<Vector<Real>>;
    bytes += sizeof(State::prefix) * (chunks - 1) * (shape.rows / kLanes<Real>);
  }
  const Scratch scratch(bytes);
  if (!scratch.data) return Status::kOutOfMemory;

  Tile<Real> tile(shape, op.planes, scratch.data);
  for (int64_t k = begin; k < end; ++k) {
    tile.move_to(k * shape.rows, op.gates.rows);
    chunks == 1 ? scan_whole_rows(op, tile) : scan_in_chunks(op, tile);
  }
  return tile.saw_bad_value() ? Status::kBadValue : Status::kOk;
}

template <class Scan>
Status run_scan(const Scan& op, int threads) {
  constexpr int64_t kGatesWorthAThread = 8192;
  const TileShape shape = choose_shape<typename Scan::Real>(op.gates);
  return parallel_ranges(
      ceil_div<int64_t>(op.gates.rows, shape.rows),
      useful_threads(threads, op.gates.rows * op.rounds(), kGatesWorthAThread),
      [&](int64_t begin, int64_t end) { return scan_tiles(op, shape, begin, end); });
}

}  // namespace
}  // namespace fastexit::cpu
