// Cuts a scan over gates into tiles, and shares them among threads.
#pragma once

#include "api/halt.h"
#include "cpu/parallel.h"
#include "cpu/register_tile.h"
#include "cpu/row_vectors.h"
#include "cpu/staged_tile.h"
#include "math/fixed_rounds.h"

namespace fastexit::cpu {
namespace {

// float64 is for checking, and an x86 without AVX2 is rare. Both are kept quick to compile.
#if defined(__SSE2__) && !defined(__AVX2__)
template <class Scan>
constexpr bool kIsTuned = false;
#else
template <class Scan>
constexpr bool kIsTuned = kIsSingle<typename Scan::Real>;
#endif

// Four vectors spill some registers, but that costs less than waiting on one chain of instructions.
template <class Scan, class Real = typename Scan::Real>
using LaneFor = StagedLane<Bundle<
    Real, !kIsTuned<Scan> ? 1 : (kIsa == Isa::kBaseline ? 2 : 4) / (Scan::kSeldomUsed ? 2 : 1)>>;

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
Status scan_staged(const Scan& shared, TileShape shape, int64_t begin, int64_t end) {
  using ScanTile = StagedTile<LaneFor<Scan>>;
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
    if constexpr (kIsTuned<Scan> && !Scan::kSeldomUsed) {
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

// With 16-byte vectors, a line of rows has far more values than there are registers.
using RegisterRounds =
    std::conditional_t<kIsa == Isa::kBaseline, RoundCounts<>, RoundCounts<kRegisterRounds>>;

// For tiles that are full.
template <class Scan, int kForm>
__attribute__((noinline)) Status scan_in_registers(Scan op, int tile_rows, int64_t begin,
                                                   int64_t end) {
  // A cache line of rows at least: the rounds of a power of two of rows share a cache set, which
  // would drop half a line before its other half was written. Scans with few live values take two.
  using V = Bundle<float, (Scan::kHasManyValues ? 64 : 128) / kVectorBytes>;
  static_assert(LaneFor<Scan>::kWidth % V::kWidth == 0, "a tile is a whole number of these");
  op.fix(kRegisterRounds, kForm);
  Mask<float> bad{};
  for (int64_t k = begin; k < end; ++k) {
    V sums[] = {0.0f, 0.0f};
    for (int row = 0; row < tile_rows; row += V::kWidth) {
      RegisterTile<V, Scan::kFixedPlanes> tile(k * tile_rows + row);
      scan_whole_rows(op, tile);
      bad = bad | tile.lane.bad;
      if constexpr (Scan::kSums) {
        sums[0] = sums[0] + tile.lane.get(0, 0), sums[1] = sums[1] + tile.lane.get(1, 0);
      }
    }
    if constexpr (Scan::kSums) {
      if (!op.partial_sums) continue;
      op.partial_sums[2 * k] = sum_of_lanes(sum_of_vectors(sums[0]));
      op.partial_sums[2 * k + 1] = sum_of_lanes(sum_of_vectors(sums[1]));
    }
  }
  return any(bad) ? Status::kBadValue : Status::kOk;
}

template <class Scan>
Status scan_range(const Scan& op, TileShape shape, int64_t begin, int64_t end) {
  Status status = Status::kOk;
  if (RegisterRounds::serve(op)) {
    const int64_t full = smaller(end, op.gates.rows / shape.rows);
    RegisterRounds::dispatch(op, [&](auto, auto form) {
      status = scan_in_registers<Scan, decltype(form)::value>(op, shape.rows, begin, full);
    });
    begin = full;
  }
  return begin < end && status == Status::kOk ? scan_staged(op, shape, begin, end) : status;
}

template <class Scan>
Status run_scan(const Scan& op, int threads) {
  constexpr int64_t kGatesWorthAThread = 8192;
  const TileShape shape = choose_shape<Scan>(op.gates);
  return parallel_ranges(
      ceil_div<int64_t>(op.gates.rows, shape.rows),
      useful_threads(threads, op.gates.rows * op.rounds(), kGatesWorthAThread),
      [&](int64_t begin, int64_t end) { return scan_range(op, shape, begin, end); });
}

}  // namespace
}  // namespace fastexit::cpu
