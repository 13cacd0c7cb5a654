// The order of work in a kernel that scans rows of gates, shared by every back end.
//
// A back end supplies a Tile: some rows, and scratch planes that hold `tile.chunk_rounds()` rounds
// of them. It copies between matrices and planes (`load`, `store`), and hands out Lanes
// (`each_lane`). A Lane is one row on CUDA, and a few SIMD vectors of rows on a CPU.
//
// A Scan supplies the arithmetic:
//   State<V>, start, finish   what a lane carries from round to round
//   sweeps, sweep             preliminary passes over the rounds, which write no output
//   scan                      the pass that fills the output planes
//   load, store               the planes that a pass reads and writes
//   kReverse                  `scan` runs from the last round to the first. It needs the planes
//                             that `replay` fills, going forward from `State::prefix`.
//   kMayEndEarly, is_done     no later round can change the results
//   kSums, partial_sums       `finish` leaves two values a row at the start of planes 0 and 1, and
//                             each tile's sums of them are wanted
//   kSeldomUsed               a short build matters more than the last of its speed
//   kHasManyValues            so many are live at once that more rows would only spill them
//   kForms, form, fix         the jobs that are also compiled for each short row length; see
//                             math/fixed_rounds.h
//   kLightForm                a form that only leaves work out, and so suits longer rows too; or 0
#pragma once

#include <utility>

#include "math/storage.h"

namespace fastexit {

struct Chunk {
  int first;
  int count;
};

// One that is known to hold the type of the arithmetic, so a tile needs no code for the others.
struct RealMatrix : Matrix {};

template <class Real, class AnyMatrix, class Visit>
FASTEXIT_INLINE void with_storage_of(const AnyMatrix& matrix, Visit visit) {
  if constexpr (std::is_same_v<AnyMatrix, RealMatrix>) {
    visit(Real{});
  } else {
    with_storage<Real>(matrix.dtype, visit);
  }
}

template <class Body, int... kSteps>
FASTEXIT_INLINE void each_step_unrolled(int count, Body body,
                                        std::integer_sequence<int, kSteps...>) {
  ((kSteps < count ? body(kSteps) : void()), ...);
}

// Calls `body(k)` for k in [0, count). A Lane's planes stay in registers only if every index is a
// constant, so for one with fixed rounds the loop is written out.
template <class Lane, class Body>
FASTEXIT_INLINE void each_step(int count, Body body) {
  if constexpr (Lane::kFixedRounds > 0) {
    each_step_unrolled(count, body, std::make_integer_sequence<int, Lane::kFixedRounds>{});
  } else {
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int k = 0; k < count; ++k) body(k);
  }
}

// What `Scan::load` is told when the pass is not one of the sweeps.
constexpr int kReplayPass = -1, kScanPass = -2;

// The usual case: a tile holds whole rows, so every pass runs on one load.
template <class Scan, class Tile>
FASTEXIT_INLINE void scan_whole_rows(const Scan& op, Tile& tile) {
  const Chunk row{0, op.rounds()};
  op.load(tile, row, kScanPass);
  tile.barrier();
  tile.each_lane([&](auto& lane) FASTEXIT_INLINE_LAMBDA {
    auto state = op.start(lane);
    for (int pass = 0; pass < op.sweeps(); ++pass) op.sweep(pass, lane, state, row);
    if constexpr (Scan::kReverse) op.replay(lane, state, row);
    op.scan(lane, state, row);
    op.finish(lane, state);
  });
  tile.barrier();
  op.store(tile, row);
}

template <class Scan, class Tile>
FASTEXIT_INLINE void scan_in_chunks(const Scan& op, Tile& tile) {
  using State = typename Scan::template State<typename Tile::Value>;
  typename Tile::template PerLane<State> states;
  const int size = tile.chunk_rounds(), chunks = ceil_div(op.rounds(), size);
  const auto chunk_at = [&](int k) {
    return Chunk{k * size, smaller(size, op.rounds() - k * size)};
  };
  const auto run_pass = [&](int pass, Chunk chunk, auto body) FASTEXIT_INLINE_LAMBDA {
    op.load(tile, chunk, pass);
    tile.barrier();
    tile.each_lane([&](auto& lane) FASTEXIT_INLINE_LAMBDA { body(lane, states[lane]); });
    tile.barrier();
  };

  tile.each_lane([&](auto& lane) FASTEXIT_INLINE_LAMBDA { states[lane] = op.start(lane); });
  for (int pass = 0; pass < op.sweeps(); ++pass) {
    for (int k = 0; k < chunks; ++k) {
      run_pass(pass, chunk_at(k), [&](auto& lane, State& state) FASTEXIT_INLINE_LAMBDA {
        op.sweep(pass, lane, state, chunk_at(k));
      });
    }
  }

  if constexpr (Scan::kReverse) {
    typename Tile::template Checkpoints<decltype(State::prefix)> checkpoints(tile);
    for (int k = 0; k < chunks - 1; ++k) {
      run_pass(kReplayPass, chunk_at(k), [&](auto& lane, State& state) FASTEXIT_INLINE_LAMBDA {
        checkpoints.at(lane, k) = state.prefix;
        op.replay(lane, state, chunk_at(k));
      });
    }
    tile.turn_back();  // Only a hint, for prefetching.
    for (int k = chunks - 1; k >= 0; --k) {
      run_pass(kScanPass, chunk_at(k), [&](auto& lane, State& state) FASTEXIT_INLINE_LAMBDA {
        if (k < chunks - 1) state.prefix = checkpoints.at(lane, k);
        op.replay(lane, state, chunk_at(k));
        op.scan(lane, state, chunk_at(k));
      });
      op.store(tile, chunk_at(k));
      tile.barrier();
    }
  } else {
    for (int k = 0; k < chunks; ++k) {
      bool done = true;
      run_pass(kScanPass, chunk_at(k), [&](auto& lane, State& state) FASTEXIT_INLINE_LAMBDA {
        op.scan(lane, state, chunk_at(k));
        if constexpr (Scan::kMayEndEarly) done &= op.is_done(lane, state, (k + 1) * size);
      });
      op.store(tile, chunk_at(k));
      if constexpr (Scan::kMayEndEarly) {
        if (tile.barrier_all(done)) break;
      } else {
        tile.barrier();
      }
    }
  }
  tile.each_lane([&](auto& lane) FASTEXIT_INLINE_LAMBDA { op.finish(lane, states[lane]); });
}

}  // namespace fastexit
